#include "checkpoint/json.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>

#include "moefuse/error.hpp"

namespace moefuse::checkpoint {
namespace {

constexpr std::size_t kMaxShownBytes = 200;

// Text from a file, short and printable enough for a message.
std::string shown(std::string_view text) {
  std::string result(text.substr(0, kMaxShownBytes));
  std::replace_if(result.begin(), result.end(), [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text.size() > kMaxShownBytes ? result + "..." : result;
}

// The length of the string literal at the start of `text`, or of all the text if the literal never closes.
std::size_t string_length(std::string_view text) {
  for (std::size_t i = 1; i < text.size(); i += text[i] == '\\' ? 2 : 1) {
    if (text[i] == '"') return i + 1;
  }
  return text.size();
}

// Python writes these bare, which JSON forbids.
std::string_view python_constant(std::string_view text) {
  for (const std::string_view constant : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(constant)) return constant;
  }
  return {};
}

// Goes over the text ahead of the parser: enforces the limits, turns Python's constants into strings, and cuts a long
// table between two members into pieces that are each a document.
class Scanner {
 public:
  // `table` is the key of the object to cut, empty for the outermost. Without it there is one piece.
  Scanner(std::string_view text, const fs::path& file, std::optional<std::string_view> table = {})
      : rest_(text),
        file_(file),
        table_depth_(!table           ? kMaxJsonDepth + 1
                     : table->empty() ? 1
                                      : 2),
        table_key_(literal(table.value_or(""))) {
    if (text.size() > kMaxJsonBytes) {
      fail(file, fmt::format("has {} bytes of JSON; the limit is {} MiB", text.size(), kMaxJsonBytes >> 20));
    }
  }

  // Whether another piece follows.
  [[nodiscard]] bool was_cut() const { return was_cut_; }

  std::string next_piece() {
    std::string piece = !was_cut_ ? "" : table_depth_ == 1 ? "{" : fmt::format("{{{}:{{", table_key_);
    was_cut_ = false;
    int values = 0;
    while (!rest_.empty()) {
      const std::string_view token = next_token();
      was_cut_ = token == "," && in_table_ && depth_ == table_depth_ && values >= kPieceValues;
      if (was_cut_) return piece.append(table_depth_, '}');
      if ((token == "," || token == "{" || token == "[") && ++values > kMaxJsonValues) {
        fail(file_, fmt::format("has more JSON values than the limit of {}", kMaxJsonValues));
      }
      if (python_constant(token).empty()) {
        piece += token;
      } else {
        piece += literal(token);
      }
    }
    return piece;
  }

 private:
  static constexpr int kPieceValues = 1 << 14;

  // A string, one of Python's constants or a single character.
  std::string_view next_token() {
    const char c = rest_.front();
    const std::size_t length =
        c == '"' ? string_length(rest_) : std::max<std::size_t>(python_constant(rest_).size(), 1);
    const std::string_view token = rest_.substr(0, length);
    rest_.remove_prefix(length);
    if (c == '"') last_string_ = token;
    if (c == '}' || c == ']') --depth_;
    if (c == '{' || c == '[') {
      if (++depth_ > kMaxJsonDepth)
        fail(file_, fmt::format("its JSON nests deeper than the limit of {}", kMaxJsonDepth));
      if (depth_ == table_depth_) in_table_ = c == '{' && (depth_ == 1 || last_string_ == table_key_);
    }
    return token;
  }

  std::string_view rest_;
  const fs::path& file_;
  int table_depth_;
  std::string table_key_;
  std::string_view last_string_;
  int depth_ = 0;
  bool in_table_ = false;
  bool was_cut_ = false;
};

}  // namespace

struct Json::Document {
  fs::path file;
  nlohmann::json root;
};

Json Json::parse(std::string_view text, const fs::path& file) { return build(Scanner(text, file).next_piece(), file); }

void Json::for_each_tensor(std::string_view text, const fs::path& file, std::string_view within,
                           const std::function<void(const Json&)>& visit) {
  Scanner scanner(text, file, within);
  int count = 0;
  do {
    const Json piece = build(scanner.next_piece(), file);
    for (const Json& member : (within.empty() ? piece : piece[within]).members()) {
      if (++count > kMaxTensors) fail(file, fmt::format("lists more tensors than the limit of {}", kMaxTensors));
      visit(member);
    }
  } while (scanner.was_cut());
}

Json Json::build(const std::string& standard_text, const fs::path& file) {
  Json result;
  try {
    result.document_ = std::make_shared<Document>(Document{file, nlohmann::json::parse(standard_text)});
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();  // "[json.exception.<id>] <reason>"
    fail(file, fmt::format("is not valid UTF-8 JSON: {}", shown(reason.substr(reason.find(' ') + 1))));
  }
  result.value_ = &result.document_->root;
  if (!result.value_->is_object()) result.refuse("an object");
  return result;
}

Json Json::child(const nlohmann::json* value, std::string_view key) const {
  Json result;
  result.document_ = document_;
  result.value_ = value != nullptr && !value->is_null() ? value : nullptr;
  // Children repeat this path, so a huge key must not reach them whole.
  result.path_ = path_.substr(0, kMaxShownBytes).append(path_.empty() ? "" : ".").append(key);
  return result;
}

Json Json::operator[](std::string_view key) const {
  if (value_ == nullptr) return child(nullptr, key);
  if (!value_->is_object()) refuse("an object");
  const auto found = value_->find(key);
  return child(found == value_->end() ? nullptr : &*found, key);
}

Json Json::first_of(std::initializer_list<std::string_view> keys) const {
  std::vector<std::string> missing;
  for (const std::string_view key : keys) {
    if (Json value = (*this)[key]) return value;
    missing.emplace_back(key);
  }
  return child(nullptr, join(missing, " or "));
}

std::vector<Json> Json::items() const {
  if (value_ == nullptr) return {};
  if (!value_->is_array()) refuse("a list");
  std::vector<Json> result;
  result.reserve(value_->size());
  for (const nlohmann::json& item : *value_) result.push_back(child(&item, std::to_string(result.size())));
  return result;
}

std::vector<Json> Json::members() const {
  if (value_ == nullptr) return {};
  if (!value_->is_object()) refuse("an object");
  std::vector<Json> result;
  result.reserve(value_->size());
  for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    result.push_back(child(&value, key));
    result.back().key_ = key;
  }
  return result;
}

std::int64_t Json::integer(std::int64_t min, std::int64_t max) const {
  // A double holds every size that a file can have, and lets 8.0 stand for 8.
  const double value = value_ != nullptr && value_->is_number() ? value_->get<double>() : std::nan("");
  if (!(value >= static_cast<double>(min) && value <= static_cast<double>(max)) || value != std::floor(value)) {
    refuse(fmt::format("a whole number from {} to {}", min, max));
  }
  return static_cast<std::int64_t>(value);
}

double Json::number() const {
  if (is("Infinity")) return std::numeric_limits<double>::infinity();
  if (value_ == nullptr || !value_->is_number()) refuse("a number");
  return value_->get<double>();
}

bool Json::boolean() const {
  if (value_ == nullptr || !value_->is_boolean()) refuse("true or false");
  return value_->get<bool>();
}

const std::string& Json::text() const {
  if (value_ == nullptr || !value_->is_string()) refuse("a string");
  return value_->get_ref<const std::string&>();
}

bool Json::is(std::string_view expected) const {
  return value_ != nullptr && value_->is_string() && text() == expected;
}

bool Json::empty() const { return value_ == nullptr || value_->empty(); }

std::string Json::complaint(std::string_view expected) const {
  return fmt::format("{}: {} is {}; expected {}", document_->file.native(), path_.empty() ? "the JSON" : shown(path_),
                     value_ == nullptr ? "missing" : shown(value_->dump(-1, ' ', /*ensure_ascii=*/true)), expected);
}

void Json::refuse(std::string_view expected) const { throw CheckpointError(complaint(expected)); }

std::string literal(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  std::string result;
  for (const std::string& part : parts) result.append(&part == parts.data() ? "" : separator).append(part);
  return result;
}

std::string indent_json(std::string_view text) { return nlohmann::json::parse(std::string(text)).dump(2); }

}  // namespace moefuse::checkpoint
