#include "amx/adapter.h"
#include "arrays.h"
#include "unlocked.h"

namespace kt {
namespace {

using Factors = std::optional<std::tuple<py::array, py::array, py::array>>;  // a, b and scales

FactorSource source_of(const ExpertShape& shape, Part part, const Factors& factors) {
  if (!factors) return {};
  const auto& [a, b, scales] = *factors;
  KT_REQUIRE(a.ndim() == 3 && b.ndim() == 3, "a and b must have three dimensions");
  const int rank = a.shape(1);
  const bool a_shared = a.shape(0) == 1, b_shared = b.shape(0) == 1;
  return {rank,
          view<const float>(a, "a", {a_shared ? 1 : shape.experts, rank, inputs_of(shape, part)}),
          view<const float>(b, "b", {b_shared ? 1 : shape.experts, outputs_of(shape, part), rank}),
          view<const float>(scales, "scales", {shape.experts}),
          a_shared,
          b_shared};
}

void add_layer(AdapterWriter& writer, const Factors& gate, const Factors& up, const Factors& down) {
  const ExpertShape& shape = writer.shape();
  const std::array sources{source_of(shape, kGate, gate), source_of(shape, kUp, up), source_of(shape, kDown, down)};
  const py::gil_scoped_release unlocked;
  writer.add_layer(sources);
}

template <Part kPart>
std::optional<AdapterPart> part_of(const AdapterLayer& layer) {
  return layer.parts[kPart].rank ? std::optional(layer.parts[kPart]) : std::nullopt;
}

std::vector<std::optional<AdapterLayer>> layers_of(const PackedAdapter& adapter) {
  std::vector<std::optional<AdapterLayer>> layers;
  for (const AdapterLayer& layer : adapter.layers())
    layers.push_back(layer.bytes ? std::optional(layer) : std::nullopt);
  return layers;
}

}  // namespace

void bind_adapters(py::module_& module) {
  module.def(
      "adapter_layer_bounds",
      [](const ExpertLayout& layout, int rank) { return adapter_layer_bounds(layout.shape, rank); }, "layout"_a,
      "rank"_a);

  py::class_<AdapterPart>(module, "AdapterPart")
      .def_readonly("rank", &AdapterPart::rank)
      .def_readonly("scales_offset", &AdapterPart::scales_offset)
      .def_readonly("a_offset", &AdapterPart::a_offset)
      .def_readonly("a_shared", &AdapterPart::a_shared)
      .def_readonly("b_offset", &AdapterPart::b_offset)
      .def_readonly("b_shared", &AdapterPart::b_shared);

  py::class_<AdapterLayer>(module, "AdapterLayer")
      .def_readonly("offset", &AdapterLayer::offset)
      .def_readonly("common_bytes", &AdapterLayer::common_bytes)
      .def_readonly("expert_bytes", &AdapterLayer::expert_bytes)
      .def_readonly("bytes", &AdapterLayer::bytes)
      .def_property_readonly("gate", &part_of<kGate>)
      .def_property_readonly("up", &part_of<kUp>)
      .def_property_readonly("down", &part_of<kDown>);

  using Packed = const PackedAdapter&;
  py::class_<PackedAdapter, std::unique_ptr<PackedAdapter, DeleteUnlocked>>(module, "PackedAdapter",
                                                                            py::buffer_protocol())
      .def(py::init([](int fd, const ExpertLayout& layout) { return new PackedAdapter(fd, layout.shape); }), "fd"_a,
           "layout"_a)
      .def_property_readonly("rank", &PackedAdapter::rank)
      .def_property_readonly("layers", &layers_of)
      .def_property_readonly("address", [](Packed it) { return uintptr_t(it.mapping().data()); })
      .def_property_readonly("size", [](Packed it) { return it.mapping().size(); })
      .def_buffer([](Packed it) { return py::buffer_info(it.mapping().data(), py::ssize_t(it.mapping().size())); });

  py::class_<AdapterWriter>(module, "AdapterWriter")
      .def(py::init([](int fd, const ExpertLayout& layout) { return new AdapterWriter(fd, layout.shape); }),
           "empty_memfd"_a, "layout"_a)
      .def("add_layer", &add_layer, py::kw_only(), "gate"_a = py::none(), "up"_a = py::none(), "down"_a = py::none())
      .def("finish", &AdapterWriter::finish, Unlocked())
      .def_property_readonly("size", &AdapterWriter::bytes);
}

}  // namespace kt
