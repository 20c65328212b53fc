// What converting a checkpoint needs: changes of format.
#include "amx/decode.h"
#include "amx/gguf.h"
#include "amx/grids.h"
#include "amx/quantize.h"
#include "matrices.h"

namespace kt {
namespace {

using Sums = std::pair<double, double>;

template <auto kQuantize>
Sums quantize_by_row(py::array weights, py::array codes, py::array factors) {
  const int rows = weights.shape(0), depth = weights.shape(1);
  const auto* from = view<const uint16_t>(weights, "weights", {rows, depth});
  auto* to_codes = view<uint8_t>(codes, "codes", {rows, depth});
  auto* to_factors = view<float>(factors, "factors", {rows});
  const py::gil_scoped_release unlocked;
  const Loss loss = kQuantize(from, rows, depth, to_codes, to_factors);
  return {loss.error, loss.size};
}

Sums quantize_by_group(py::array weights, py::array codes, py::array scales) {
  const int rows = weights.shape(0), depth = weights.shape(1);
  const auto* from = view<const uint16_t>(weights, "weights", {rows, depth});
  auto* to_codes = view<uint8_t>(codes, "codes", {rows, depth / 2});
  auto* to_scales = view<uint8_t>(scales, "scales", {rows, depth / 32});
  const py::gil_scoped_release unlocked;
  const Loss loss = quantize_mxfp4(from, rows, depth, to_codes, to_scales);
  return {loss.error, loss.size};
}

Sums quantize_with_offsets(py::array weights, py::object matrix) {
  const auto [encoding, to] = described(matrix);
  const auto* from = view<const uint16_t>(weights, "weights", {to.rows, to.depth});
  const py::gil_scoped_release unlocked;
  const Loss loss = quantize_int4(encoding.format, from, to.rows, to.depth, const_cast<uint8_t*>(to.codes),
                                  const_cast<uint8_t*>(to.scales));
  return {loss.error, loss.size};
}

Sums expand_matrix(py::object matrix, py::array weights) {
  const auto [encoding, source] = described(matrix);
  auto* to = view<uint16_t>(weights, "weights", {source.rows, source.depth});
  const py::gil_scoped_release unlocked;
  const Loss loss = expand(encoding, source, to);
  return {loss.error, loss.size};
}

template <class T>
void decode_as(py::object matrix, py::array values) {
  const auto [encoding, source] = described(matrix);
  T* to = view<T>(values, "values", {source.rows, source.depth});
  const py::gil_scoped_release unlocked;
  for (int row = 0; row < source.rows; ++row) decode_row(encoding, source, row, to + size_t(row) * source.depth);
}

void transcode(const std::string& format, py::array blocks, py::array codes, py::array scales) {
  const GgufType& type = gguf_type(format_named(format));
  const Storage storage = storage_of({type.format});
  const py::ssize_t rows = blocks.shape(0), count = blocks.shape(1) / type.bytes, depth = count * type.weights;
  const auto* from = view<const uint8_t>(blocks, "blocks", {rows, count * type.bytes});
  auto* to_codes = view<uint8_t>(codes, "codes", {rows, depth * storage.code_bits / 8});
  auto* to_scales = view<uint8_t>(scales, "scales", {rows, depth / storage.scale_depth * storage.scale_bytes});
  const py::gil_scoped_release unlocked;
  from_gguf(type, from, rows * count, to_codes, to_scales);
}

template <const auto& kGrid>
py::tuple grid() {
  return py::make_tuple(std::to_array(kGrid.levels), kShortPoints<kGrid>);
}

}  // namespace

void bind_convert(py::module_& module) {
  module.def("quantize_fp8", &quantize_by_row<quantize_fp8>);
  module.def("quantize_int8", &quantize_by_row<quantize_int8>);
  module.def("quantize_mxfp4", &quantize_by_group);
  module.def("quantize_int4", &quantize_with_offsets);
  module.def("expand", &expand_matrix);
  module.def("decode", [](py::object matrix, py::array values) {
    values.itemsize() == sizeof(double) ? decode_as<double>(matrix, values) : decode_as<float>(matrix, values);
  });
  module.def("from_gguf", &transcode);
  py::dict types;
  for (const auto& [format, weights, bytes, first_half, halves] : kGgufTypes)
    types[name_of(format)] = py::make_tuple(weights, bytes, first_half, halves);
  module.attr("GGUF_TYPES") = types;
  module.attr("GRIDS") = py::dict(py::arg("iq2_s") = grid<kIq2SGrid>(), py::arg("iq2_xs") = grid<kIq2XsGrid>(),
                                  py::arg("iq2_xxs") = grid<kIq2XxsGrid>(), py::arg("iq3_s") = grid<kIq3SGrid>(),
                                  py::arg("iq3_xxs") = grid<kIq3XxsGrid>());
}

}  // namespace kt
