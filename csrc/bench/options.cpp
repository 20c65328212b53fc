#include "bench/options.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "amx/require.h"

namespace kt {
namespace {

constexpr char kUsage[] = R"(usage: kt-microbench [kernels] [layer] [barrier] [mailbox] [limits] [options]
  --shape HIDDEN,WIDTH,EXPERTS,TOP_K   (2048,768,128,8)
  --formats A,B    bf16, fp8, fp8_channel, int8, mxfp4, nvfp4, int4, uint4, or a GGUF type such as q4_k; q4_k+q6_k
                   gives down its own, and A+B+C each of gate, up and down (all that fit the shape)
  --isa A,B        (kernels: all that run here; the rest: the best)
  --tokens 1,8,512  --threads N  --seconds S  --working-set-gb G  --check 0
  --set NAME=A,B   also time the layer with each value of a threshold in tuning.h; may be repeated)";

std::vector<std::string> split(const std::string& text, char separator = ',') {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

template <class T>
T positive(const std::string& text) {
  std::istringstream stream(text);
  T value;
  KT_REQUIRE(stream >> value && stream.eof() && value > 0,
             std::string("expected a positive ") + (std::is_integral_v<T> ? "integer" : "number") + ", not " + text);
  return value;
}

std::vector<int> numbers(const std::string& text) {
  std::vector<int> values;
  for (const auto& part : split(text)) values.push_back(positive<int>(part));
  KT_REQUIRE(!values.empty(), kUsage);
  return values;
}

// As in `kt-bench`, plain FP8 is the kind with block scales.
std::string option_name(Format format) {
  return format == Format::kFp8 ? "fp8_channel" : format == Format::kFp8Block ? "fp8" : name_of(format);
}

Encoding encoding_named(const std::string& name) {
  for (int format = 0; format < kFormats; ++format)
    if (option_name(Format(format)) == name) return {Format(format)};
  throw std::invalid_argument(kUsage);
}

Options::Mix mix_named(const std::string& name) {
  const auto parts = split(name, '+');
  KT_REQUIRE(parts.size() >= 1 && parts.size() <= kParts, kUsage);
  return {name, {encoding_named(parts[0]), encoding_named(parts[parts.size() / 3]), encoding_named(parts.back())}};
}

void add_variants(const std::string& setting, std::vector<Options::Variant>& variants) {
  const auto sides = split(setting, '=');
  const auto field = std::ranges::find_if(
      kTuningFields, [&](const auto& known) { return sides.size() == 2 && sides[0] == known.first; });
  KT_REQUIRE(field != std::end(kTuningFields), kUsage);
  for (const int value : numbers(sides[1])) {
    variants.push_back({sides[0] + "=" + std::to_string(value), {}});
    variants.back().tuning.*field->second = value;
  }
}

}  // namespace

Options::Options(int count, char** words) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu)
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);

  const std::vector<std::string> all_suites{"kernels", "layer", "barrier", "mailbox", "limits"};
  for (int i = 1; i < count; ++i) {
    const std::string word = words[i];
    if (std::ranges::count(all_suites, word)) {
      suites.push_back(word);
      continue;
    }
    KT_REQUIRE(++i < count, kUsage);
    const std::string value = words[i];
    if (word == "--shape") {
      const auto sizes = numbers(value);
      KT_REQUIRE(sizes.size() == 4 && sizes[3] <= sizes[2], kUsage);
      shape = {1, sizes[2], sizes[0], sizes[1]}, top_k = sizes[3];
    } else if (word == "--formats") {
      for (const auto& name : split(value)) formats.push_back(mix_named(name));
    } else if (word == "--threads") {
      KT_REQUIRE(numbers(value)[0] <= int(cpus.size()), "--threads is more than the CPUs allowed");
      cpus.resize(numbers(value)[0]);
    } else if (word == "--isa") {
      isas = split(value);
    } else if (word == "--tokens") {
      tokens = numbers(value);
    } else if (word == "--seconds") {
      seconds = positive<double>(value);
    } else if (word == "--working-set-gb") {
      working_set_gb = positive<double>(value);
      KT_REQUIRE(working_set_gb >= 1e-3 && working_set_gb * 1e9 < sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
                 "--working-set-gb must be at least 0.001, and less than the machine's memory");
    } else if (word == "--check") {
      check = value != "0";
    } else {
      KT_REQUIRE(word == "--set", kUsage);
      add_variants(value, variants);
    }
  }
  if (suites.empty()) suites = all_suites;
  if (!formats.empty()) return;
  for (int format = 0; format < kFormats; ++format) {
    const int group = is_block_format(Format(format)) ? kFormatTable[format].storage.scale_depth : 1;
    if (shape.hidden % group == 0 && shape.width % group == 0)
      formats.push_back(mix_named(option_name(Format(format))));
  }
}

}  // namespace kt
