// Makes a C++ function callable from Python, for the commonest arguments only.
//
// A call is declined, by returning None, unless every argument has just the expected type and
// nothing is watching: no mode, transform or tracer. The caller then takes the general path, which
// is also the one to explain a mistake. So nothing here converts leniently or raises a TypeError.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/operator.h"

namespace normops::python {

// An int, or a tuple or list of them. None and () mean every dim.
struct DimList {
  at::DimVector values;

  at::OptionalIntArrayRef or_all() const {
    return values.empty() ? std::nullopt : at::OptionalIntArrayRef(values);
  }
};

// A tuple, a list or a torch.Size.
struct Sizes {
  at::DimVector values;
};

// An int64 tensor.
struct Indices {
  Tensor values;
};

// Results that become a struct sequence of this type, or a plain tuple if it is null.
template <class Tuple>
struct Record {
  PyTypeObject* type;
  Tuple fields;
};

// Whether this thread runs plain eager PyTorch. Modes, transforms and tracers all add a key.
inline bool is_eager() {
  return c10::default_included_set.isSupersetOf(
             c10::impl::tls_local_dispatch_key_set().included_) &&
         !at::impl::torch_function_mode_enabled();
}

inline bool has_kernel(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

// Strided, on a device that has kernels, and neither a wrapper nor a lazy view.
inline bool is_ordinary(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain{
      Key::ADInplaceOrView,
      Key::CPU,
      Key::AutogradCPU,
      Key::AutocastCPU,
#ifdef NORMOPS_WITH_CUDA
      Key::CUDA,
      Key::AutogradCUDA,
      Key::AutocastCUDA,
#endif
  };
  return tensor.defined() && kPlain.isSupersetOf(tensor.key_set());
}

inline bool has_kernel(const Tensor& tensor) {
  return is_ordinary(tensor) && has_kernel(tensor.scalar_type());
}

// Each `read` returns whether it took the object.
inline bool read(PyObject* object, Tensor& tensor) {
  if (!THPVariable_CheckExact(object)) {
    return false;
  }
  tensor = THPVariable_Unpack(object);
  return has_kernel(tensor);
}

inline bool read(PyObject* object, Indices& indices) {
  read(object, indices.values);
  return is_ordinary(indices.values) && indices.values.scalar_type() == at::kLong;
}

inline bool read(PyObject* object, at::ScalarType& dtype) {
  if (!THPDtype_Check(object)) {
    return false;
  }
  dtype = reinterpret_cast<THPDtype*>(object)->scalar_type;
  return has_kernel(dtype);
}

inline bool read(PyObject* object, bool& flag) {
  flag = object == Py_True;
  return PyBool_Check(object);
}

inline bool read(PyObject* object, int64_t& integer) {
  if (!PyLong_CheckExact(object)) {
    return false;
  }
  int overflow = 0;
  integer = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
}

inline bool read(PyObject* object, double& number) {
  if (PyFloat_CheckExact(object)) {
    number = PyFloat_AS_DOUBLE(object);
    return true;
  }
  int64_t integer = 0;
  const bool is_integer = read(object, integer);
  number = static_cast<double>(integer);
  return is_integer;
}

// The caller's reference keeps the characters alive.
inline bool read(PyObject* object, std::string_view& text) {
  if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_COMPACT_ASCII(object)) {
    return false;
  }
  text = {static_cast<const char*>(PyUnicode_DATA(object)),
          static_cast<size_t>(PyUnicode_GET_LENGTH(object))};
  return true;
}

inline bool read_items(PyObject* sequence, at::DimVector& values) {
  PyObject** items = PySequence_Fast_ITEMS(sequence);
  return std::all_of(items, items + PySequence_Fast_GET_SIZE(sequence),
                     [&](PyObject* item) { return read(item, values.emplace_back()); });
}

inline bool read(PyObject* object, DimList& dims) {
  if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object)) {
    return object == Py_None || read(object, dims.values.emplace_back());
  }
  return read_items(object, dims.values);
}

inline bool read(PyObject* object, Sizes& sizes) {
  return (PyTuple_Check(object) || PyList_CheckExact(object)) && read_items(object, sizes.values);
}

template <class T>
bool read(PyObject* object, std::optional<T>& value) {
  return object == Py_None || read(object, value.emplace());
}

// Each `wrap` returns a new reference, or null with a Python error set.
inline PyObject* wrap(bool flag) { return PyBool_FromLong(flag ? 1 : 0); }
inline PyObject* wrap(Tensor tensor) { return THPVariable_Wrap(std::move(tensor)); }

template <class Tuple>
PyObject* wrap(Record<Tuple> record) {
  auto tuple = pybind11::reinterpret_steal<pybind11::object>(
      record.type != nullptr ? PyStructSequence_New(record.type)
                             : PyTuple_New(std::tuple_size_v<Tuple>));
  Py_ssize_t index = 0;
  const auto append = [&](Tensor& field) {
    PyObject* item = wrap(std::move(field));
    PyTuple_SET_ITEM(tuple.ptr(), index++, item);
    return item != nullptr;
  };
  const bool filled =
      tuple && std::apply([&](auto&... field) { return (append(field) && ...); }, record.fields);
  return filled ? tuple.release().ptr() : nullptr;
}

// A function may itself decline, by returning nullopt.
template <class Result>
PyObject* wrap(std::optional<Result> result) {
  return result.has_value() ? wrap(std::move(*result)) : Py_NewRef(Py_None);
}

template <class Result, class... Parameters>
PyObject* call(Result (*function)(Parameters...), PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == sizeof...(Parameters), "expected ", sizeof...(Parameters),
                   " arguments, but got ", count);
  std::tuple<std::decay_t<Parameters>...> arguments;
  const auto read_all = [&](auto&... argument) { return (read(*objects++, argument) && ...); };
  if (!is_eager() || !std::apply(read_all, arguments)) {
    Py_RETURN_NONE;
  }
  return wrap([&] {
    const pybind11::gil_scoped_release unlocked;
    return std::apply(function, arguments);
  }());
  END_HANDLE_TH_ERRORS
}

// An entry of a module's method table. All arguments are positional.
template <auto kFunction>
PyMethodDef method(const char* name) noexcept {
  const auto entry = [](PyObject* /*module*/, PyObject* const* objects, Py_ssize_t count) {
    return call(kFunction, objects, count);
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+entry)), METH_FASTCALL,
          nullptr};
}

}  // namespace normops::python
