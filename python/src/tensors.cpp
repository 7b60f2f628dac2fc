#include "tensors.hpp"

#include <fmt/core.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <vector>

#include "moefuse/error.hpp"

namespace moefuse::python {
namespace {

using Code = nb::dlpack::dtype_code;
using DlTensor = nb::dlpack::dltensor;

// The two structs of DLPack 1.x that nanobind does not declare.
struct ManagedTensor {
  std::array<std::uint32_t, 2> version;
  void* context;
  void (*release)(ManagedTensor*);
  std::uint64_t flags;
  DlTensor tensor;
};

struct ExchangeApi {
  std::array<std::uint32_t, 2> version;
  const void* older_api;
  int (*allocate)(DlTensor* prototype, ManagedTensor** out, void* error,
                  void (*set_error)(void* error, const char* kind, const char* message));
  const void* export_managed;
  const void* import_managed;
  int (*view)(void* object, DlTensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

struct Torch {
  nb::handle module;
  PyTypeObject* tensor_type = nullptr;
  const ExchangeApi* api = nullptr;
} torch;

struct TypeEntry {
  DType dtype;
  nb::dlpack::dtype dlpack;
  const char* torch_name;
};

constexpr nb::dlpack::dtype dlpack_type(Code code, std::uint8_t bits, std::uint16_t lanes = 1) {
  return {.code = static_cast<std::uint8_t>(code), .bits = bits, .lanes = lanes};
}

// The last two are other spellings of packed 4-bit weights.
constexpr std::array<TypeEntry, 10> kTypes{{
    {DType::kBF16, dlpack_type(Code::Bfloat, 16), "bfloat16"},
    {DType::kF32, dlpack_type(Code::Float, 32), "float32"},
    {DType::kI32, dlpack_type(Code::Int, 32), "int32"},
    {DType::kU8, dlpack_type(Code::UInt, 8), "uint8"},
    {DType::kI64, dlpack_type(Code::Int, 64), "int64"},
    {DType::kF16, dlpack_type(Code::Float, 16), "float16"},
    {DType::kE4M3, dlpack_type(Code::Float8_E4M3FN, 8), "float8_e4m3fn"},
    {DType::kE8M0, dlpack_type(Code::Float8_E8M0FNU, 8), "float8_e8m0fnu"},
    {DType::kU8, dlpack_type(Code::Int, 8), "int8"},
    {DType::kU8, dlpack_type(Code::Float4_E2M1FN, 4, 2), "float4_e2m1fn_x2"},
}};

const TypeEntry& entry_of(DType dtype) { return *std::ranges::find(kTypes, dtype, &TypeEntry::dtype); }

std::string text_of(nb::handle tensor, const char* attribute) {
  return nb::str(nb::handle(nb::getattr(tensor, attribute))).c_str();
}

DType dtype_of(const DlTensor& view, nb::handle tensor, std::string_view name) {
  const auto* entry = std::ranges::find(kTypes, view.dtype, &TypeEntry::dlpack);
  if (entry == kTypes.end()) {
    throw TypeError(fmt::format(
        "{} is {}; moefuse takes float32, bfloat16, float16, float8_e4m3fn, float8_e8m0fnu, uint8, int32 and int64",
        name, text_of(tensor, "dtype")));
  }
  return entry->dtype;
}

nb::dlpack::device dlpack_device(Device device) {
  return {.device_type = device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value,
          .device_id = device.index};
}

std::invalid_argument unreadable(nb::handle tensor, std::string_view name) {
  return std::invalid_argument(
      fmt::format("{} is a {} of layout {} on {}; it must be a strided tensor with memory of its own on cpu or cuda",
                  name, nb::inst_name(tensor).c_str(), text_of(tensor, "layout"), text_of(tensor, "device")));
}

std::vector<std::int64_t> list_of(const Extents& extents, int rank) {
  return {extents.begin(), extents.begin() + rank};
}

}  // namespace

void connect_to_torch() {
  torch.module = nb::module_::import_("torch").release();
  const nb::object type = torch.module.attr("Tensor");
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  const auto table = nb::cast<nb::capsule>(type.attr("__dlpack_c_exchange_api__"));
  torch.api = static_cast<const ExchangeApi*>(table.data("dlpack_exchange_api"));
  if (torch.api->version[0] != 1) throw nb::import_error("moefuse needs a torch that speaks DLPack 1");
}

MutableView view_of(nb::handle tensor, std::string_view name) {
  if (!PyObject_TypeCheck(tensor.ptr(), torch.tensor_type)) {
    throw TypeError(fmt::format("{} is a {}; it must be a torch.Tensor", name, nb::inst_name(tensor).c_str()));
  }
  DlTensor from;
  if (torch.api->view(tensor.ptr(), &from) != 0) {
    PyErr_Clear();
    throw unreadable(tensor, name);
  }
  const bool cuda = from.device.device_type == nb::device::cuda::value;
  if (!cuda && from.device.device_type != nb::device::cpu::value) throw unreadable(tensor, name);
  if (from.ndim > kMaxRank) {
    throw std::invalid_argument(fmt::format("{} has {} dimensions; the limit is {}", name, from.ndim, kMaxRank));
  }
  MutableView view{.data = static_cast<std::byte*>(from.data) + from.byte_offset,
                   .dtype = dtype_of(from, tensor, name),
                   .device = cuda ? Device::cuda(from.device.device_id) : Device::cpu(),
                   .rank = from.ndim};
  std::copy_n(from.shape, from.ndim, view.shape.begin());
  std::copy_n(from.strides, from.ndim, view.strides.begin());
  // Wrappers such as DTensor have a shape and no memory.
  if (from.data == nullptr && view.elements() > 0) throw unreadable(tensor, name);
  return view;
}

MutableView optional_view_of(nb::handle tensor, std::string_view name) {
  return tensor.is_none() ? MutableView{} : view_of(tensor, name);
}

nb::object alias(nb::handle tensor, const TensorView& part) {
  if (tensor.is_none()) return nb::none();
  const TensorView whole = view_of(tensor, "tensor");
  const auto bytes = static_cast<const std::byte*>(part.data) - static_cast<const std::byte*>(whole.data);
  const auto offset = nb::cast<std::int64_t>(tensor.attr("storage_offset")()) + bytes / size_of(part.dtype);
  return tensor.attr("as_strided")(list_of(part.shape, part.rank), list_of(part.strides, part.rank), offset);
}

nb::object new_tensor(DType dtype, std::span<const std::int64_t> shape, Device device) {
  return torch.module.attr("empty")(std::vector(shape.begin(), shape.end()),
                                    nb::arg("dtype") = torch.module.attr(entry_of(dtype).torch_name),
                                    nb::arg("device") = to_string(device));
}

Tensor TorchAllocator::operator()(DType dtype, std::span<const std::int64_t> shape, Device device) {
  const nb::gil_scoped_acquire held;
  const MutableView view = view_of(tensors_.emplace_back(new_tensor(dtype, shape, device)), "result");
  if (writer_ == kAnyStream) synchronize(device, current_stream(device));
  return {view, nullptr};
}

nb::object TorchAllocator::tensor_of(const TensorView& view) const {
  if (!view.present()) return nb::none();
  for (const nb::object& tensor : tensors_) {
    const TensorView made = view_of(tensor, "result");
    if (made.data == view.data && made.dtype == view.dtype && made.shape == view.shape) return tensor;
  }
  throw std::logic_error("the library returned a tensor that it did not allocate through torch");
}

Tensor scratch(std::size_t bytes, Device device) {
  auto size = static_cast<std::int64_t>(bytes);
  DlTensor prototype{.device = dlpack_device(device), .ndim = 1, .dtype = entry_of(DType::kU8).dlpack, .shape = &size};
  const auto set_error = [](void* error, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(error) = message;
  };
  std::string error;
  ManagedTensor* managed = nullptr;
  if (torch.api->allocate(&prototype, &managed, &error, set_error) != 0) {
    throw OutOfMemory(fmt::format("cannot allocate a workspace of {} bytes: {}", bytes, error));
  }
  return {MutableView::dense(managed->tensor.data, DType::kU8, {size}, device),
          std::shared_ptr<ManagedTensor>(managed, managed->release)};
}

Stream current_stream(Device device) {
  Stream stream;
  if (device.is_cuda() && torch.api->current_stream(nb::device::cuda::value, device.index, &stream.handle) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace moefuse::python
