// Files as checkpoints need them: mapped for reading, and written so that a failure leaves nothing behind.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

namespace moefuse::checkpoint {

namespace fs = std::filesystem;

// Throws a CheckpointError that starts with the file's name.
[[noreturn]] void fail(const fs::path& file, std::string_view problem);

// Whether anything has this name, a broken link included.
bool is_taken(const fs::path& path);

class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);

  [[nodiscard]] std::string_view bytes() const { return {mapping_.get(), size_}; }
  // Takes the pages read so far out of this process. They stay in the page cache, and come back when touched.
  void release_pages() const;

 private:
  std::shared_ptr<char> mapping_;
  std::size_t size_ = 0;
};

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return descriptor_; }

 private:
  int descriptor_;
};

// A file that did not exist before.
class NewFile {
 public:
  explicit NewFile(const fs::path& path);

  void write_at(std::uint64_t offset, std::string_view bytes) const;
  // Some file systems report a full disk only here.
  void sync() const;

 private:
  fs::path path_;
  Descriptor descriptor_;
};

void write_file(const fs::path& path, std::string_view bytes);

// A temporary name beside a file or folder in the making. What is written there is removed unless published.
class Draft {
 public:
  explicit Draft(fs::path final_path);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  [[nodiscard]] const fs::path& path() const { return path_; }
  void publish() const;

 private:
  fs::path final_path_;
  fs::path path_;
};

}  // namespace moefuse::checkpoint
