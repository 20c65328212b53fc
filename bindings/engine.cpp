// kt_service._engine: the CPU engine. Bindings check arguments and forward them.
#include "amx/kernel_set.h"
#include "amx/limits.h"
#include "arrays.h"

PYBIND11_MODULE(_engine, module) {
  pybind11::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, pybind11::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
  module.def("choose_kernels", [](const std::string& isa) { return kt::choose_kernels(isa).name; });
  module.def("runnable_kernels", &kt::runnable_kernels);
  module.def("kernel_choice_note", &kt::kernel_choice_note);
  module.def("dram_read_rate", &kt::dram_read_rate, kt::Unlocked());
  module.def("tile_rate", &kt::tile_rate, kt::Unlocked());
  kt::bind_layout(module);
  kt::bind_experts(module);
  kt::bind_adapters(module);
  kt::bind_mailbox(module);
  kt::bind_dense(module);
  kt::bind_convert(module);
  kt::bind_tables(module);
}
