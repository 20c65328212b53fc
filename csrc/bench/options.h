#pragma once

#include <string>
#include <vector>

#include "amx/layout.h"
#include "amx/tuning.h"

namespace kt {

constexpr const char* kFormatNames[] = {"bf16", "fp8_channel", "fp8", "int8", "mxfp4", "nvfp4", "int4"};

struct Options {
  struct Variant {
    std::string name;
    Tuning tuning;
  };

  Options(int count, char** words);

  std::vector<std::string> suites, isas;
  std::vector<Format> formats;
  std::vector<int> tokens{1, 8, 512}, cpus;
  std::vector<Variant> variants{{"default", {}}};
  ExpertShape shape{1, 128, 2048, 768};
  int top_k = 8;
  double seconds = 0.3, working_set_gb = 2;
  bool check = true;
};

}  // namespace kt
