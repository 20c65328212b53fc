// Every threshold of the engine. `kt-microbench --set NAME=A,B` times the alternatives side by side.
// On AMX, tiles lose at one row. Time others on one thread too: on many, a shared host's noise hides gains of 10%.
// There a step of four tile products takes 40 ns on an undisturbed core, but mostly 150 ns with four threads or more.
// On one thread, the tiles' spans and sums below gain 3% to 12% over smaller ones. Fetching in bursts or into L1 is up
// to 22% slower, and stores through the cache up to 9%.
#pragma once

#include <utility>

namespace kt {

struct Tuning {
  int tile_min_rows = 5;         // an expert with fewer rows runs on vectors
  int block_tile_min_rows = 12;  // the same for block formats, whose vectors are faster and whose tiles slower
  int job_rows = 320;            // most rows that share one pass over an expert's weights
  int vector_span_kib = 512;     // packed activations that stay in L2 while weights stream past
  int vector_sums_kib = 768;     // partial sums that wait in L2 for the next span
  int byte_sweep_rows = 64;      // rows that pass by a step of unpacked weights: their inputs and sums stay in L1
  int tile_span_kib = 1280;      // every core with tiles has 2 MiB of L2
  int tile_sums_kib = 5120;    // past L2: they are fetched beside the products, while packing again would hold those up
  int vector_prefetch = 2048;  // bytes ahead in each of a group's four panels
  int waiting_prefetch_kib = 256;  // of down, while gate and up are unfinished
  int tile_prefetch = 8192;        // bytes ahead in each of a pair's two panels
  int adapter_prefetch = 4096;     // bytes ahead in a panel of an adapter's A
  int tasks_per_thread = 2;        // a task takes this fraction of a thread's share of what is left
  int min_task_kib = 48;           // of weights: starting a task takes as long as reading 16 KiB
  int wave_mib = 256;              // expert outputs held before they are summed
  int stream_mib = 8;              // larger outputs are written past the cache
};

constexpr std::pair<const char*, int Tuning::*> kTuningFields[] = {
    {"tile_min_rows", &Tuning::tile_min_rows},
    {"block_tile_min_rows", &Tuning::block_tile_min_rows},
    {"job_rows", &Tuning::job_rows},
    {"vector_span_kib", &Tuning::vector_span_kib},
    {"vector_sums_kib", &Tuning::vector_sums_kib},
    {"byte_sweep_rows", &Tuning::byte_sweep_rows},
    {"tile_span_kib", &Tuning::tile_span_kib},
    {"tile_sums_kib", &Tuning::tile_sums_kib},
    {"vector_prefetch", &Tuning::vector_prefetch},
    {"tile_prefetch", &Tuning::tile_prefetch},
    {"tasks_per_thread", &Tuning::tasks_per_thread},
    {"waiting_prefetch_kib", &Tuning::waiting_prefetch_kib},
    {"min_task_kib", &Tuning::min_task_kib},
    {"wave_mib", &Tuning::wave_mib},
    {"stream_mib", &Tuning::stream_mib},
    {"adapter_prefetch", &Tuning::adapter_prefetch},
};

}  // namespace kt
