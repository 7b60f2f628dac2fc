// The parts of moefuse._native. It keeps no tensor: every call is given all that it reads.
#pragma once

#include <nanobind/nanobind.h>

namespace moefuse::python {

void bind_weights(nanobind::module_& module);
void bind_layers(nanobind::module_& module);
void bind_checkpoints(nanobind::module_& module);

template <class Work>
auto without_gil(const Work& work) {
  const nanobind::gil_scoped_release released;
  return work();
}

}  // namespace moefuse::python
