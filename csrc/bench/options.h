#pragma once

#include <string>
#include <vector>

#include "amx/layout.h"
#include "amx/tuning.h"

namespace kt {

struct Options {
  struct Variant {
    std::string name;
    Tuning tuning;
  };

  struct Mix {
    std::string name;
    LayerEncoding encodings;
  };

  Options(int count, char** words);

  std::vector<std::string> suites, isas;
  std::vector<Mix> formats;
  std::vector<int> tokens{1, 8, 512}, cpus;
  std::vector<Variant> variants{{"default", {}}};
  ExpertShape shape{1, 128, 2048, 768};
  int top_k = 8;
  double seconds = 0.3, working_set_gb = 2;
  bool check = true;
};

}  // namespace kt
