#include "support/arena.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <new>

namespace moefuse::test {

MutableView Arena::allocate(DType dtype, const Shape& shape) {
  if (device_.is_cuda()) return gpu_tensors_.emplace_back(dtype, shape, device_);
  MutableView view = MutableView::dense(nullptr, dtype, shape);
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t bytes = view.elements() * size_of(dtype);
  const std::size_t usable = (bytes + page - 1) / page * page;
  const std::size_t mapped = usable + page;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mappings_.emplace_back(start, [mapped](void* mapping) { munmap(mapping, mapped); });
  std::byte* guard = static_cast<std::byte*>(start) + usable;
  if (mprotect(guard, page, PROT_NONE) != 0) throw std::bad_alloc();
  view.data = guard - bytes;
  return view;
}

MutableView Arena::hold(const TensorView& tensor) {
  if (!tensor.present()) return {};
  const MutableView held = allocate(tensor.dtype, {tensor.sizes().begin(), tensor.sizes().end()});
  copy(tensor, held);
  return held;
}

MutableView Arena::workspace(std::size_t bytes) {
  const MutableView memory = allocate(DType::kU8, {static_cast<std::int64_t>(bytes)});
  poison(memory);
  return memory;
}

}  // namespace moefuse::test
