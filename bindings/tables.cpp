// Tables that stay in their files, and the n-gram embedding that reads one.
#include "amx/ngrams.h"
#include "matrices.h"

namespace kt {
namespace {

using Place = std::pair<int, int64_t>;
using Names = std::vector<std::string>;
using Numbers = std::vector<int64_t>;

auto open_table(const Names& paths, const Names& names,
                const std::vector<std::tuple<int64_t, Place, Place, float>>& fields, const std::string& format,
                const std::string& dtype, bool is_gguf, int width) {
  std::vector<TablePart> parts;
  for (const auto& [rows, codes, scales, factor] : fields)
    parts.push_back({rows, {codes.first, codes.second}, {scales.first, scales.second}, factor});
  const ScaleType floats = dtype == "F32" ? ScaleType::kF32 : dtype == "F16" ? ScaleType::kF16 : ScaleType::kBf16;
  return std::make_shared<RowReader>(paths, names, parts, RowFormat{format_named(format), floats, is_gguf, width});
}

void read_rows(const RowReader& reader, py::array rows, py::array out) {
  const py::ssize_t count = rows.shape(0);
  const std::span numbers(view<const int64_t>(rows, "rows", {count}), count);
  auto* to = view<uint16_t>(out, "out", {count, reader.width()});
  const py::gil_scoped_release unlocked;
  reader.read(numbers, to);
}

void read_ngrams(const NGramReader& reader, py::array ids, py::array out) {
  const py::ssize_t tokens = ids.shape(0);
  const auto* from = view<const int32_t>(ids, "ids", {tokens, reader.size()});
  auto* to = view<uint16_t>(out, "out", {tokens, reader.width()});
  const py::gil_scoped_release unlocked;
  reader.read(from, tokens, to);
}

}  // namespace

void bind_tables(py::module_& module) {
  py::class_<RowReader, std::shared_ptr<RowReader>>(module, "RowReader")
      .def(py::init(&open_table), "paths"_a, "names"_a, "parts"_a, "format"_a, "dtype"_a, "is_gguf"_a, "width"_a)
      .def("read", &read_rows, "rows"_a, "out"_a)
      .def("evict", &RowReader::evict, Unlocked())
      .def_property_readonly("counts", &RowReader::counts);

  py::class_<NGramReader, std::shared_ptr<NGramReader>>(module, "NGramReader")
      .def(py::init([](std::shared_ptr<RowReader> table, Numbers multipliers, Numbers sizes, Numbers offsets, int end) {
             return std::make_shared<NGramReader>(table, NGramHash{multipliers, sizes, offsets, end});
           }),
           "table"_a, "multipliers"_a, "sizes"_a, "offsets"_a, "end_token"_a)
      .def("read", &read_ngrams, "ids"_a, "out"_a)
      .def_readonly("table", &NGramReader::table)
      .def_property_readonly("size", &NGramReader::size)
      .def_property_readonly("width", &NGramReader::width);

  py::class_<NGramServer>(module, "NGramServer")
      .def(py::init<std::shared_ptr<NGramReader>, int, int>(), "reader"_a, "memfd"_a, "max_tokens"_a)
      .def("wake", &NGramServer::wake)
      .def("replace", &NGramServer::replace, "reader"_a)
      .def_property_readonly("doorbell", &NGramServer::doorbell)
      .def_property_readonly("problem", &NGramServer::problem);
}

}  // namespace kt
