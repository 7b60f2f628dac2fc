// JSON values that know where they came from, so that a wrong one is reported with its file and key.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/files.hpp"

namespace moefuse::checkpoint {

// Checked before anything is built, so together they bound the memory.
inline constexpr std::size_t kMaxJsonBytes = std::size_t{128} << 20;
inline constexpr int kMaxJsonValues = 1 << 20;  // held at one time
inline constexpr int kMaxJsonDepth = 64;
inline constexpr int kMaxTensors = 1 << 21;  // in a header or an index

// A null is absent, like a missing key. The typed getters refuse an absent value.
class Json {
 public:
  Json() = default;
  // The text is an object. It may start with a byte-order mark and hold Python's NaN and Infinity.
  static Json parse(std::string_view text, const fs::path& file);
  static Json read(const fs::path& file) { return parse(MappedFile(file).bytes(), file); }
  // Visits the members of a table of tensors: the whole object, or the one under the key `within`. Such a table can
  // have a million members, so they are parsed a few at a time.
  static void for_each_tensor(std::string_view text, const fs::path& file, std::string_view within,
                              const std::function<void(const Json&)>& visit);

  explicit operator bool() const { return value_ != nullptr; }
  [[nodiscard]] Json operator[](std::string_view key) const;
  // The first of several spellings that is present.
  [[nodiscard]] Json first_of(std::initializer_list<std::string_view> keys) const;
  // Both are empty for an absent value.
  [[nodiscard]] std::vector<Json> items() const;
  [[nodiscard]] std::vector<Json> members() const;
  // The key of one of members().
  [[nodiscard]] std::string_view key() const { return key_; }

  [[nodiscard]] std::int64_t integer(std::int64_t min, std::int64_t max) const;
  [[nodiscard]] double number() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] bool is(std::string_view expected) const;
  // Absent, or an object or array with nothing in it.
  [[nodiscard]] bool empty() const;

  // "<file>: <key> is <value>; expected <expected>"
  [[nodiscard]] std::string complaint(std::string_view expected) const;
  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  struct Document;
  static Json build(const std::string& standard_text, const fs::path& file);
  [[nodiscard]] Json child(const nlohmann::json* value, std::string_view key) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string path_;
  std::string_view key_;
};

// A JSON string literal. Messages quote names from files this way too, which defuses control characters.
std::string literal(std::string_view text);

std::string join(std::span<const std::string> parts, std::string_view separator);

// JSON text laid out with one value a line.
std::string indent_json(std::string_view text);

}  // namespace moefuse::checkpoint
