// moefuse._native: the library's calls on torch tensors.
#include <nanobind/stl/string.h>

#include <exception>

#include "bindings.hpp"
#include "moefuse/error.hpp"
#include "tensors.hpp"

namespace moefuse::python {
namespace {

void bind_errors(nb::module_& module) {
  nb::exception<CheckpointError>(module, "CheckpointError", PyExc_RuntimeError).attr("__module__") = "moefuse";
  nb::exception<DeviceError>(module, "DeviceError", PyExc_RuntimeError).attr("__module__") = "moefuse";
  // The translator registered last is tried first.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    } catch (const OutOfMemory& error) {
      PyErr_SetString(nb::module_::import_("torch").attr("OutOfMemoryError").ptr(), error.what());
    }
  });
}

}  // namespace
}  // namespace moefuse::python

NB_MODULE(_native, module) {  // NOLINT(readability-identifier-naming): the module's name in Python
  using namespace moefuse::python;
  connect_to_torch();
  // Torch's operator registry outlives the interpreter, and holds on to the package.
  nb::set_leak_warnings(false);
  module.attr("__version__") = MOEFUSE_VERSION;
  module.def("available_devices", [] {
    nb::list names;
    for (const moefuse::Device device : moefuse::available_devices()) names.append(to_string(device));
    return names;
  });
  bind_errors(module);
  bind_weights(module);
  bind_layers(module);
  bind_checkpoints(module);
}
