// Checked views of numpy arrays. Nothing is converted or copied: a wrong array is an error.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "amx/require.h"

namespace kt {

namespace py = pybind11;
using namespace py::literals;
using Unlocked = py::call_guard<py::gil_scoped_release>;
using Shape = std::initializer_list<py::ssize_t>;

inline std::string shape_text(const py::ssize_t* sizes, size_t count) {
  std::string text = "[";
  for (size_t i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(sizes[i]);
  return text + "]";
}

// BF16 and quantised codes arrive under several dtypes, so unsigned types are checked by size alone.
template <class T>
T* view(const py::array& array, const char* name, Shape shape, bool rows_may_have_gaps = false) {
  using Element = std::remove_const_t<T>;
  const char kind = std::is_floating_point_v<T> ? 'f' : 'i';
  KT_REQUIRE(array.itemsize() == sizeof(T) && (std::is_unsigned_v<T> || array.dtype().kind() == kind),
             std::string(name) + " must hold " + std::string(py::str(py::dtype::of<Element>())) + ", not " +
                 std::string(py::str(array.dtype())));
  KT_REQUIRE(std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim()),
             std::string(name) + " must have shape " + shape_text(shape.begin(), shape.size()) + ", not " +
                 shape_text(array.shape(), array.ndim()));
  KT_REQUIRE(array.flags() & py::array::c_style || (rows_may_have_gaps && array.strides(array.ndim() - 1) == sizeof(T)),
             std::string(name) + " must be contiguous");
  KT_REQUIRE(std::is_const_v<T> || array.writeable(), std::string(name) + " must be writable");
  return static_cast<T*>(const_cast<void*>(array.data()));
}

template <class T>
T* view(const std::optional<py::array>& array, const char* name, Shape shape) {
  return array ? view<T>(*array, name, shape) : nullptr;
}

void bind_layout(py::module_& module);
void bind_experts(py::module_& module);
void bind_adapters(py::module_& module);
void bind_mailbox(py::module_& module);
void bind_dense(py::module_& module);
void bind_convert(py::module_& module);
void bind_tables(py::module_& module);

}  // namespace kt
