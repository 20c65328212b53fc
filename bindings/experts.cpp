#include "amx/moe.h"
#include "arrays.h"

namespace kt {
namespace {

// In the order of their enums.
constexpr const char* kFormatNames[] = {"bf16", "fp8", "fp8_block", "int8", "mxfp4", "nvfp4", "int4"};
constexpr const char* kScaleTypeNames[] = {"bfloat16", "float16", "float32"};
constexpr const char* kActivationNames[] = {"swiglu", "gpt_oss", "gelu", "gelu_tanh"};

template <class Enum>
Enum named(const std::string& name, std::span<const char* const> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  KT_REQUIRE(found != names.end(), "the engine does not know " + name);
  return Enum(found - names.begin());
}

// `matrix` has the arrays `codes`, `scales`, `factors` and `bias`; those that the encoding lacks are None.
Source source_of(const py::object& matrix, const Encoding& encoding, int rows, int depth) {
  if (matrix.is_none()) return {};
  const Storage storage = storage_of(encoding);
  const auto part = [&](const char* name, bool expected) {
    const py::object array = matrix.attr(name);
    KT_REQUIRE(expected ? py::isinstance<py::array>(array) : array.is_none(),
               std::string(name) + (expected ? " must be an array" : " must be None") + " in this encoding");
    return array.cast<std::optional<py::array>>();
  };
  const auto bytes = [&](const std::optional<py::array>& array, const char* name, int count, int bytes_each) {
    return array ? view<const uint8_t>(py::array(array->attr("view")("uint8")), name, {count, bytes_each}) : nullptr;
  };
  const int scale_rows = storage.scale_lanes == 1 ? rows / kPanelRows : rows;
  return {rows,
          depth,
          bytes(part("codes", true), "the codes' bytes", rows, depth * storage.code_bits / 8),
          bytes(part("scales", storage.scale_bytes), "the scales' bytes", scale_rows,
                ceil_div(depth, storage.scale_depth) * storage.scale_bytes),
          view<const float>(part("factors", storage.factor_lanes), "factors", {rows}),
          view<const float>(part("bias", encoding.biased), "bias", {rows})};
}

void pack(const Arena& arena, int layer, int expert, py::object gate, py::object up, py::object down) {
  const auto& [layers, experts, hidden, width] = arena.layout().shape;
  const Encoding& encoding = arena.layout().encoding;
  const Source sources[] = {source_of(gate, encoding, width, hidden), source_of(up, encoding, width, hidden),
                            source_of(down, encoding, hidden, width)};
  const py::gil_scoped_release unlocked;
  for (const Source& source : sources) check_finite(encoding, source);
  arena.pack(layer, expert, sources[0], sources[1], sources[2]);
}

void run(Engine& engine, int layer, py::array x, py::array ids, py::array weights, py::array out,
         std::optional<py::array> slots, const std::vector<const PackedAdapter*>& adapters) {
  std::vector<Seat> seats(1);
  for (const PackedAdapter* adapter : adapters) seats.push_back({adapter});
  const int tokens = ids.shape(0), top_k = ids.shape(1), hidden = engine.shape().hidden;
  const Batch batch{layer,
                    tokens,
                    top_k,
                    view<const Bf16>(x, "x", {tokens, hidden}),
                    view<const int32_t>(ids, "ids", {tokens, top_k}),
                    view<const float>(weights, "weights", {tokens, top_k}),
                    view<float>(out, "out", {engine.pool().nodes(), tokens, hidden}),
                    size_t(tokens) * hidden,
                    view<const int32_t>(slots, "slots", {tokens}),
                    seats};
  const py::gil_scoped_release unlocked;
  engine.run(batch);
}

size_t expert_bytes(const ExpertLayout& layout) {
  size_t bytes = 0;
  for (int i = 0; i < layout.slice_count; ++i) bytes += layout.slices[i].record_bytes;
  return bytes;
}

void bind_layout(py::module_& module) {
  py::class_<Storage>(module, "Storage")
      .def_readonly("code_bits", &Storage::code_bits)
      .def_readonly("scale_depth", &Storage::scale_depth)
      .def_readonly("scale_bytes", &Storage::scale_bytes)
      .def_readonly("scale_lanes", &Storage::scale_lanes)
      .def_readonly("factor_lanes", &Storage::factor_lanes);

  py::class_<MatrixLayout>(module, "MatrixLayout")
      .def_readonly("panels", &MatrixLayout::panels)
      .def_readonly("depth", &MatrixLayout::depth)
      .def_readonly("panel_bytes", &MatrixLayout::panel_bytes)
      .def_readonly("panel_scale_bytes", &MatrixLayout::panel_scale_bytes)
      .def_readonly("scales_offset", &MatrixLayout::scales_offset)
      .def_readonly("factors_offset", &MatrixLayout::factors_offset)
      .def_readonly("bias_offset", &MatrixLayout::bias_offset)
      .def_readonly("bytes", &MatrixLayout::bytes);

  py::class_<Slice>(module, "Slice")
      .def_readonly("columns", &Slice::columns)
      .def_readonly("gate_up", &Slice::gate_up)
      .def_readonly("down", &Slice::down)
      .def_readonly("record_bytes", &Slice::record_bytes);

  using Layout = const ExpertLayout&;
  py::class_<ExpertLayout>(module, "Layout")
      .def(py::init([](int layers, int experts, int hidden, int width, const std::string& format, int int4_group,
                       const std::string& int4_scale, bool biased) {
             return ExpertLayout({layers, experts, hidden, width},
                                 {named<Format>(format, kFormatNames), int4_group,
                                  named<ScaleType>(int4_scale, kScaleTypeNames), biased});
           }),
           py::kw_only(), "layers"_a, "experts"_a, "hidden"_a, "width"_a, "format"_a = "bf16", "int4_group"_a = 32,
           "int4_scale"_a = "bfloat16", "biased"_a = false)
      .def_property_readonly("layers", [](Layout it) { return it.shape.layers; })
      .def_property_readonly("experts", [](Layout it) { return it.shape.experts; })
      .def_property_readonly("hidden", [](Layout it) { return it.shape.hidden; })
      .def_property_readonly("width", [](Layout it) { return it.shape.width; })
      .def_property_readonly("format", [](Layout it) { return kFormatNames[int(it.encoding.format)]; })
      .def_property_readonly("int4_scale", [](Layout it) { return kScaleTypeNames[int(it.encoding.int4_scale)]; })
      .def_property_readonly("biased", [](Layout it) { return bool(it.encoding.biased); })
      .def_property_readonly("storage", [](Layout it) { return storage_of(it.encoding); })
      .def_property_readonly("slices", [](Layout it) { return std::vector(it.slices, it.slices + it.slice_count); })
      .def_property_readonly("expert_bytes", &expert_bytes)
      .def_readonly("slice_count", &ExpertLayout::slice_count)
      .def_readonly("layer_bytes", &ExpertLayout::layer_bytes);

  module.attr("PANEL_ROWS") = kPanelRows;
  module.attr("WORKSPACE_BYTES") = kWorkspaceBytes;
}

}  // namespace

void bind_experts(py::module_& module) {
  bind_layout(module);

  py::class_<Arena>(module, "Arena", py::buffer_protocol())
      .def_static("create", &Arena::create, "empty_memfd"_a, "layout"_a)
      .def_static("open", &Arena::open, "fd"_a)
      .def("bind_to_nodes", &Arena::bind_to_nodes, "node_of_pool"_a)
      .def(
          "populate_huge_pages",
          [](const Arena& arena, size_t offset, size_t size) {
            return arena.mapping().populate_huge_pages(offset, size);
          },
          Unlocked())
      .def("pack", &pack, "layer"_a, "expert"_a, "gate"_a, "up"_a, "down"_a)
      .def("begin_update", &Arena::begin_update)
      .def("commit", &Arena::commit, "note"_a = "")
      .def_property_readonly("weight_version", &Arena::weight_version)
      .def_property_readonly("note", [](const Arena& arena) { return py::bytes(arena.note()); })
      .def_property_readonly("whole", &Arena::whole)
      .def_property_readonly("layout", &Arena::layout)
      .def_property_readonly("address", [](const Arena& arena) { return uintptr_t(arena.mapping().data()); })
      .def_property_readonly("size", [](const Arena& arena) { return arena.mapping().size(); })
      .def_buffer([](const Arena& arena) {
        return py::buffer_info(arena.weights(), py::ssize_t(arena.mapping().size() - kPageBytes));
      });

  py::class_<Tuning> tuning(module, "Tuning");
  tuning.def(py::init());
  for (const auto& [name, field] : kTuningFields) tuning.def_readwrite(name, field);

  py::class_<Engine>(module, "Engine")
      .def(py::init([](const Arena& arena, const std::string& isa, const CpuLists& cpus, const std::string& activation,
                       float limit, const Tuning& tuning) {
             const auto kind = named<Activation::Kind>(activation, kActivationNames);
             return std::make_unique<Engine>(arena, Activation{kind, limit}, choose_kernels(isa), cpus, tuning);
           }),
           "arena"_a, py::kw_only(), "isa"_a, "cpus"_a, "activation"_a = "swiglu", "limit"_a = 0, "tuning"_a = Tuning())
      .def("run", &run, "layer"_a, "x"_a, "ids"_a, "weights"_a, "out"_a, "slots"_a = py::none(),
           "adapters"_a = py::list())
      .def_property_readonly("kernels", [](const Engine& engine) { return engine.kernels().name; })
      .def("counters", [](const Engine& engine) {
        const auto& counters = engine.counters();
        return py::dict("calls"_a = counters.calls.load(), "rows"_a = counters.rows.load(),
                        "adapted_rows"_a = counters.adapted_rows.load(), "vector_jobs"_a = counters.vector_jobs.load(),
                        "tile_jobs"_a = counters.tile_jobs.load(), "expert_reads"_a = counters.expert_reads.load(),
                        "nanoseconds"_a = counters.nanoseconds.load());
      });
}

}  // namespace kt
