#include "checkpoint/files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <system_error>
#include <utility>

#include "moefuse/error.hpp"

namespace moefuse::checkpoint {
namespace {

[[noreturn]] void fail_call(const fs::path& file, std::string_view action) {
  const std::string cause = std::generic_category().message(errno);
  fail(file, fmt::format("cannot {}: {}", action, cause));
}

}  // namespace

void fail(const fs::path& file, std::string_view problem) {
  throw CheckpointError(fmt::format("{}: {}", file.native(), problem));
}

bool is_taken(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Descriptor::Descriptor(const fs::path& path, int flags) : descriptor_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_call(path, (flags & O_CREAT) != 0 ? "create it" : "open it");
}

Descriptor::~Descriptor() { ::close(descriptor_); }

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK);  // a pipe would wait for its writer
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) fail_call(path, "read it");
  if (!S_ISREG(status.st_mode)) fail(path, "is not a regular file");
  if (status.st_size == 0) fail(path, "is empty");

  size_ = static_cast<std::size_t>(status.st_size);
  void* address = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED) fail_call(path, "map it");
  mapping_.reset(static_cast<char*>(address), [size = size_](char* start) { ::munmap(start, size); });

  if (bytes().starts_with("version https://git-lfs")) {
    fail(path, "is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`");
  }
}

void MappedFile::release_pages() const { ::madvise(mapping_.get(), size_, MADV_DONTNEED); }

NewFile::NewFile(const fs::path& path) : path_(path), descriptor_(path, O_WRONLY | O_CREAT | O_EXCL) {}

void NewFile::write_at(std::uint64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_call(path_, "write it");
    bytes.remove_prefix(written);
    offset += written;
  }
}

void NewFile::sync() const {
  if (::fsync(descriptor_.get()) != 0) fail_call(path_, "write it");
}

void write_file(const fs::path& path, std::string_view bytes) {
  const NewFile file(path);
  file.write_at(0, bytes);
  file.sync();
}

Draft::Draft(fs::path final_path) : final_path_(std::move(final_path)) {
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  path_ = fmt::format("{}.partial-{}-{:x}", final_path_.native(), ::gettid(), now);
}

Draft::~Draft() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void Draft::publish() const {
  if (std::rename(path_.c_str(), final_path_.c_str()) != 0) fail_call(final_path_, "create it");
}

}  // namespace moefuse::checkpoint
