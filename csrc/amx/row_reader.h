// Reads scattered rows of a table that stays in its files, and decodes them to BF16.
//
// The files are never mapped: their pages would count as our memory, and a truncated one would raise SIGBUS.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "amx/encoding.h"
#include "amx/waiting.h"

namespace kt {

// How a row is stored. With Format::kBf16, it holds floats of any of the three types.
struct RowFormat {
  Format format;
  ScaleType floats;
  bool is_gguf;  // its scales lie among its codes, in GGUF's blocks
  int width;
};

// Rows that follow each other in a file. Their scales, if they lie apart, follow each other too.
struct TablePart {
  struct Place {
    int file;
    int64_t start;
  };
  int64_t rows;
  Place codes, scales;
  float factor;
};

class RowReader {
 public:
  // `names` stand for the paths in errors. The files stay open, so they may be moved or deleted.
  RowReader(const std::vector<std::string>& paths, const std::vector<std::string>& names, std::vector<TablePart> parts,
            RowFormat format);

  int64_t rows() const { return ends_.back(); }
  int width() const { return format_.width; }
  // Any thread may call it. It throws if a file cannot be read, or has been written to since it was opened.
  void read(std::span<const int64_t> rows, uint16_t* out) const;
  // Drops the files from the page cache, for benchmarks.
  void evict() const;
  // How many reads there have been, and how many of them the page cache could not answer at once.
  std::pair<int64_t, int64_t> counts() const { return {reads_, misses_}; }

 private:
  struct File {
    File(const std::string& path, const std::string& name);
    File(const File&) = delete;
    ~File();

    bool read_cached(uint8_t* out, int bytes, int64_t offset) const;
    bool poll(uint8_t* out, int bytes, int64_t offset, Clock::time_point until) const;
    void read(uint8_t* out, int bytes, int64_t offset) const;
    void require_unchanged() const;

    std::string name;
    int descriptor;
    struct stat opened;
    mutable std::atomic<bool> knows_nowait = true;
  };

  void read_group(std::span<const int64_t> rows, uint16_t* out, Clock::duration polling) const;
  void decode(const uint8_t* stored, float factor, std::vector<uint8_t>& scratch, float* out) const;

  std::deque<File> files_;
  std::vector<TablePart> parts_;
  std::vector<int64_t> ends_;  // of each part, in the table's rows
  RowFormat format_;
  int code_bytes_, scale_bytes_;  // of a row, in the engine's form
  int stored_bytes_;              // of a row in its file, without scales that lie apart
  mutable std::atomic<int64_t> reads_ = 0, misses_ = 0;
};

}  // namespace kt
