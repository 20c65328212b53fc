// Python's `Encoding` and `Matrix`, from checkpoint/formats.py, as the engine's.
#pragma once

#include <span>

#include "amx/layout.h"
#include "arrays.h"

namespace kt {

using EncodingFields = std::tuple<std::string, int, std::string>;

template <class Enum>
Enum named(const std::string& name, std::span<const char* const> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  KT_REQUIRE(found != names.end(), "the engine does not know " + name);
  return Enum(found - names.begin());
}

Format format_named(const std::string& name);
Encoding encoding_of(const EncodingFields& fields, bool biased = false);

// `matrix` has the arrays `codes`, `scales`, `factors` and `bias`; those that the encoding lacks are None.
Source source_of(const py::object& matrix, const Encoding& encoding, int rows, int depth);
// Takes the encoding and the shape from the matrix itself.
std::pair<Encoding, Source> described(const py::object& matrix);

}  // namespace kt
