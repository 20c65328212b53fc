// Encodings, layouts, and packing a single matrix.
#include "amx/pack.h"
#include "matrices.h"

namespace kt {
namespace {

constexpr const char* kScaleTypeNames[] = {"bfloat16", "float16", "float32"};  // in the order of the enum

EncodingFields fields_of(const Encoding& encoding) {
  return {name_of(encoding.format), encoding.int4_group, kScaleTypeNames[int(encoding.int4_scale)]};
}

ExpertLayout new_layout(int layers, int experts, int hidden, int width, const std::string& format, int int4_group,
                        const std::string& int4_scale, bool biased,
                        const std::optional<std::vector<std::array<EncodingFields, kParts>>>& encodings) {
  const ExpertShape shape{layers, experts, hidden, width};
  if (!encodings) return ExpertLayout(shape, encoding_of({format, int4_group, int4_scale}, biased));
  std::vector<LayerEncoding> each;
  for (const auto& [gate, up, down] : *encodings)
    each.push_back({encoding_of(gate, biased), encoding_of(up, biased), encoding_of(down, biased)});
  return ExpertLayout(shape, each);
}

std::vector<std::pair<size_t, size_t>> record_spans(const LayerLayout& layer, int expert) {
  KT_REQUIRE(expert >= 0 && expert < layer.experts, "no such expert");
  std::vector<std::pair<size_t, size_t>> spans;
  for (int i = 0; const Slice& slice : layer.slices)
    spans.emplace_back(layer.record_offset(expert, i++), slice.record_bytes);
  return spans;
}

// The matrix must have the layout's encoding and depth, and fit its panels.
Source fitting(const MatrixLayout& layout, const py::object& matrix, const py::array& packed) {
  const int rows = py::len(matrix.attr("codes"));
  KT_REQUIRE(rows <= layout.panels * kPanelRows, "the matrix has more rows than the layout");
  KT_REQUIRE(packed.ndim() == 1 && size_t(packed.size()) >= layout.end(), "the packed bytes are too few");
  return source_of(matrix, layout.encoding, rows, layout.depth);
}

void pack_into(const MatrixLayout& layout, py::object matrix, py::array packed) {
  const Source source = fitting(layout, matrix, packed);
  uint8_t* bytes = view<uint8_t>(packed, "packed", {packed.size()});
  const py::gil_scoped_release unlocked;
  check_finite(layout.encoding, source);
  pack_matrix(layout, source, bytes);
}

void unpack_into(const MatrixLayout& layout, py::array packed, py::object matrix) {
  const Source target = fitting(layout, matrix, packed);
  unpack_matrix(layout, view<const uint8_t>(packed, "packed", {packed.size()}), target);
}

}  // namespace

Format format_named(const std::string& name) {
  for (int format = 0; format < kFormats; ++format)
    if (name == name_of(Format(format))) return Format(format);
  throw std::invalid_argument("the engine does not know " + name);
}

Encoding encoding_of(const EncodingFields& fields, bool biased) {
  const auto& [format, group, scale] = fields;
  return {format_named(format), uint8_t(std::clamp(group, 0, 255)), named<ScaleType>(scale, kScaleTypeNames), biased};
}

Source source_of(const py::object& matrix, const Encoding& encoding, int rows, int depth) {
  KT_REQUIRE(encoding_of(matrix.attr("encoding").cast<EncodingFields>(), encoding.biased) == encoding,
             std::string("the matrix must be in ") + name_of(encoding.format));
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
  const int scale_rows = storage.scale_lanes == 1 ? ceil_div(rows, kPanelRows) : rows;
  return {rows,
          depth,
          bytes(part("codes", true), "the codes' bytes", rows, depth * storage.code_bits / 8),
          bytes(part("scales", storage.scale_bytes), "the scales' bytes", scale_rows,
                ceil_div(depth, storage.scale_depth) * storage.scale_bytes),
          view<const float>(part("factors", storage.factor_lanes), "factors", {rows}),
          view<const float>(part("bias", encoding.biased), "bias", {rows})};
}

std::pair<Encoding, Source> described(const py::object& matrix) {
  const Encoding encoding = encoding_of(matrix.attr("encoding").cast<EncodingFields>(), !matrix.attr("bias").is_none());
  const py::array codes = matrix.attr("codes");
  const int bits = storage_of(encoding).code_bits, depth = codes.shape(1) * codes.itemsize() * 8 / bits;
  KT_REQUIRE(!is_block_format(encoding.format) || depth % storage_of(encoding).scale_depth == 0,
             "a row must be whole groups");
  return {encoding, source_of(matrix, encoding, codes.shape(0), depth)};
}

void bind_layout(py::module_& module) {
  py::class_<Storage>(module, "Storage")
      .def(py::init([](const EncodingFields& encoding) { return storage_of(encoding_of(encoding)); }), "encoding"_a)
      .def_readonly("code_bits", &Storage::code_bits)
      .def_readonly("scale_depth", &Storage::scale_depth)
      .def_readonly("scale_bytes", &Storage::scale_bytes)
      .def_readonly("scale_lanes", &Storage::scale_lanes)
      .def_readonly("factor_lanes", &Storage::factor_lanes);

  py::class_<MatrixLayout>(module, "MatrixLayout")
      .def(py::init([](const EncodingFields& encoding, int rows, int depth, bool biased) {
             return MatrixLayout(encoding_of(encoding, biased), rows, depth);
           }),
           "encoding"_a, "rows"_a, "depth"_a, "biased"_a = false)
      .def("pack", &pack_into, "matrix"_a, "packed"_a)
      .def("unpack", &unpack_into, "packed"_a, "into"_a)
      .def_property_readonly("encoding", [](const MatrixLayout& it) { return fields_of(it.encoding); })
      .def_property_readonly("biased", [](const MatrixLayout& it) { return bool(it.encoding.biased); })
      .def_readonly("storage", &MatrixLayout::storage)
      .def_readonly("panels", &MatrixLayout::panels)
      .def_readonly("depth", &MatrixLayout::depth)
      .def_readonly("panel_bytes", &MatrixLayout::panel_bytes)
      .def_readonly("panel_scale_bytes", &MatrixLayout::panel_scale_bytes)
      .def_readonly("codes_offset", &MatrixLayout::codes_offset)
      .def_readonly("scales_offset", &MatrixLayout::scales_offset)
      .def_readonly("factors_offset", &MatrixLayout::factors_offset)
      .def_readonly("bias_offset", &MatrixLayout::bias_offset)
      .def_readonly("codes_stride", &MatrixLayout::codes_stride)
      .def_readonly("scales_stride", &MatrixLayout::scales_stride)
      .def_readonly("factors_stride", &MatrixLayout::factors_stride)
      .def_readonly("bias_stride", &MatrixLayout::bias_stride)
      .def_readonly("bytes", &MatrixLayout::bytes);

  py::class_<Slice>(module, "Slice")
      .def_readonly("columns", &Slice::columns)
      .def_readonly("gate", &Slice::gate)
      .def_readonly("up", &Slice::up)
      .def_readonly("down", &Slice::down)
      .def_property_readonly(
          "gate_up", [](const Slice& it) { return it.gate_up.panels ? std::optional(it.gate_up) : std::nullopt; })
      .def_readonly("record_bytes", &Slice::record_bytes);

  using Layer = const LayerLayout&;
  py::class_<LayerLayout>(module, "LayerLayout")
      .def("record_spans", &record_spans, "expert"_a)
      .def_readonly("experts", &LayerLayout::experts)
      .def_readonly("hidden", &LayerLayout::hidden)
      .def_readonly("width", &LayerLayout::width)
      .def_property_readonly("biased", [](Layer it) { return bool(it.encodings[0].biased); })
      .def_property_readonly("encodings",
                             [](Layer it) {
                               const auto& [gate, up, down] = it.encodings;
                               return std::tuple(fields_of(gate), fields_of(up), fields_of(down));
                             })
      .def_readonly("slices", &LayerLayout::slices)
      .def_readonly("expert_bytes", &LayerLayout::expert_bytes)
      .def_readonly("bytes", &LayerLayout::bytes);

  using Layout = const ExpertLayout&;
  py::class_<ExpertLayout>(module, "Layout")
      .def(py::init(&new_layout), py::kw_only(), "layers"_a, "experts"_a, "hidden"_a, "width"_a, "format"_a = "bf16",
           "int4_group"_a = 32, "int4_scale"_a = "bfloat16", "biased"_a = false, "encodings"_a = py::none())
      .def(
          "layer", [](Layout it, size_t layer) -> Layer { return it.kinds[it.kind_of.at(layer)]; },
          py::return_value_policy::reference_internal)
      .def_property_readonly("layers", [](Layout it) { return it.shape.layers; })
      .def_property_readonly("experts", [](Layout it) { return it.shape.experts; })
      .def_property_readonly("hidden", [](Layout it) { return it.shape.hidden; })
      .def_property_readonly("width", [](Layout it) { return it.shape.width; })
      .def_property_readonly("biased", [](Layout it) { return bool(it.kinds[0].encodings[0].biased); })
      .def_property_readonly("bytes", &ExpertLayout::bytes)
      .def_readonly("kinds", &ExpertLayout::kinds)
      .def_readonly("kind_of", &ExpertLayout::kind_of)
      .def_readonly("layer_offsets", &ExpertLayout::layer_offsets)
      .def_readonly("slice_count", &ExpertLayout::slice_count);

  py::list formats;
  for (const auto& format : kFormatTable) formats.append(format.name);
  module.attr("FORMATS") = formats;
  module.attr("PANEL_ROWS") = kPanelRows;
}

}  // namespace kt
