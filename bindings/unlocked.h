#pragma once

#include <pybind11/pybind11.h>

namespace kt {

// For a holder whose object frees or unpins gigabytes, which takes long enough to stall the steps of other threads.
struct DeleteUnlocked {
  template <class T>
  void operator()(T* object) const {
    const pybind11::gil_scoped_release unlocked;
    delete object;
  }
};

}  // namespace kt
