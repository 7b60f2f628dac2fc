#include "support/repeats.hpp"

#include "support/gpu.hpp"

namespace moefuse::test {

OwnStream::OwnStream(Device device) : handle_(device.is_cuda() ? gpu::new_stream(device) : nullptr) {}

Repeats::Repeats(const Runner& runner)
    : runner_(runner),
      first_(copy_to(runner.run(), runner.arena.device())),
      differences_(copy_to(zeros(DType::kI32, {1}), runner.arena.device())) {}

void Repeats::launch() const {
  runner_.launch();
  if (runner_.arena.device().is_cuda()) {
    gpu::count_differences(runner_.out, first_, differences_, runner_.options.launch.stream);
  } else {
    differences_.values<std::int32_t>()[0] += same_bits(runner_.out, first_) ? 0 : 1;
    poison(runner_.out);
  }
}

bool Repeats::all_equal() const {
  synchronize(runner_.arena.device(), runner_.options.launch.stream);
  return reference::read(differences_)[0][0] == 0;
}

}  // namespace moefuse::test
