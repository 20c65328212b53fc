#include "amx/row_reader.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>

#include "amx/decode.h"
#include "amx/gguf.h"
#include "amx/layout.h"
#include "amx/planes.h"
#include "amx/require.h"
#include "amx/scalars.h"

namespace kt {
namespace {

// A thread asks the disk for a whole group before it waits for any row. io_uring would save system calls, but
// containers forbid it.
constexpr size_t kRowsAtOnce = 256;
constexpr size_t kMaxThreads = 16;
// A step's few rows are awaited without sleeping for so long. A thread that sleeps may not get its core back at once.
constexpr auto kPollingTime = std::chrono::microseconds(600);

// To BF16. A NaN stays one, so that a damaged row shows in the logits.
uint16_t rounded(float value) { return value != value ? 0x7fc0 : to_bf16(value); }

std::runtime_error unreadable(const std::string& name) {
  return std::runtime_error("cannot read " + name + " (" + std::generic_category().message(errno) +
                            "); check the file and its disk");
}

}  // namespace

RowReader::File::File(const std::string& path, const std::string& name)
    : name(name), descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor < 0 || fstat(descriptor, &opened)) throw unreadable(name);
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);  // or each row would bring its neighbours
}

RowReader::File::~File() { close(descriptor); }

// A `touch` counts too, since a write through a mapping or from another host shows in nothing but the time.
void RowReader::File::require_unchanged() const {
  struct stat now;
  if (fstat(descriptor, &now)) throw unreadable(name);
  if (now.st_size != opened.st_size || now.st_mtim.tv_sec != opened.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened.st_mtim.tv_nsec)
    throw std::runtime_error(name + " has changed while its table was being served; save new weights to other files");
}

bool RowReader::File::read_cached(uint8_t* out, int bytes, int64_t offset) const {
  if (knows_nowait.load(std::memory_order_relaxed)) {
    const iovec target{out, size_t(bytes)};
    const ssize_t done = preadv2(descriptor, &target, 1, offset, RWF_NOWAIT);
    if (done == bytes) return true;
    if (done < 0 && errno != EAGAIN) knows_nowait = false;
  }
  return false;
}

bool RowReader::File::poll(uint8_t* out, int bytes, int64_t offset, Clock::time_point until) const {
  while (knows_nowait.load(std::memory_order_relaxed) && Clock::now() < until)
    if (read_cached(out, bytes, offset)) return true;
  return false;
}

void RowReader::File::read(uint8_t* out, int bytes, int64_t offset) const {
  while (bytes) {
    const ssize_t done = pread(descriptor, out, bytes, offset);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) throw unreadable(name);
    if (!done) throw std::runtime_error(name + " was truncated while it was being served; restore it and start again");
    out += done, bytes -= done, offset += done;
  }
}

RowReader::RowReader(const std::vector<std::string>& paths, const std::vector<std::string>& names,
                     std::vector<TablePart> parts, RowFormat format)
    : parts_(std::move(parts)), format_(format) {
  const Storage storage = storage_of({format.format});
  const int bits = format.format == Format::kBf16 && format.floats == ScaleType::kF32 ? 32 : storage.code_bits;
  KT_REQUIRE(!parts_.empty() && paths.size() == names.size() && format.width > 0, "a table needs rows");
  KT_REQUIRE(!storage.scale_bytes || (storage.scale_lanes == kPanelRows && format.width % storage.scale_depth == 0),
             "a row must hold whole groups, with scales of its own");
  stored_bytes_ = code_bytes_ = format.width * bits / 8;
  scale_bytes_ = format.width / storage.scale_depth * storage.scale_bytes;
  if (format.is_gguf) stored_bytes_ = format.width / gguf_type(format.format).weights * gguf_type(format.format).bytes;
  for (size_t i = 0; i < paths.size(); ++i) files_.emplace_back(paths[i], names[i]);
  for (const TablePart& part : parts_) {
    KT_REQUIRE(std::max<size_t>(part.codes.file, part.scales.file) < files_.size(), "a part names no file");
    ends_.push_back(part.rows + (ends_.empty() ? 0 : ends_.back()));
  }
}

void RowReader::read(std::span<const int64_t> rows, uint16_t* out) const {
  if (rows.size() <= kRowsAtOnce) return read_group(rows, out, kPollingTime);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    try {
      for (size_t first; (first = next.fetch_add(kRowsAtOnce)) < rows.size();)
        read_group(rows.subspan(first, std::min(kRowsAtOnce, rows.size() - first)), out + first * width(), {});
    } catch (...) {
      next = rows.size();
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  for (size_t thread = 1; thread < std::min(kMaxThreads, rows.size() / kRowsAtOnce); ++thread)
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& helper : helpers) helper.get();
}

void RowReader::read_group(std::span<const int64_t> rows, uint16_t* out, Clock::duration polling) const {
  struct Read {
    const File* file;
    uint8_t* out;
    int bytes;
    int64_t offset;
  };
  const int apart_bytes = format_.is_gguf ? 0 : scale_bytes_, row_bytes = stored_bytes_ + apart_bytes;
  std::vector<uint8_t> stored(rows.size() * row_bytes), scratch;
  std::vector<const TablePart*> parts;
  std::vector<Read> missed;
  std::vector<bool> is_used(files_.size());

  for (size_t i = 0; i < rows.size(); ++i) {
    KT_REQUIRE(rows[i] >= 0 && rows[i] < this->rows(), "the table has no row " + std::to_string(rows[i]));
    const size_t number = std::ranges::upper_bound(ends_, rows[i]) - ends_.begin();
    const TablePart& part = parts_[number];
    const auto ask = [&](TablePart::Place place, int at, int bytes) {
      const int64_t offset = place.start + (rows[i] - ends_[number] + part.rows) * bytes;
      const Read read{&files_[place.file], &stored[i * row_bytes + at], bytes, offset};
      if (!read.file->read_cached(read.out, bytes, offset)) {
        posix_fadvise(read.file->descriptor, offset, bytes, POSIX_FADV_WILLNEED);
        missed.push_back(read);
      }
      is_used[place.file] = true;
    };
    ask(part.codes, 0, stored_bytes_);
    if (apart_bytes) ask(part.scales, stored_bytes_, apart_bytes);
    parts.push_back(&part);
  }
  const auto until = Clock::now() + polling;
  for (const auto& [file, target, bytes, offset] : missed)
    if (!file->poll(target, bytes, offset, until)) file->read(target, bytes, offset);
  for (size_t file = 0; file < files_.size(); ++file)
    if (is_used[file]) files_[file].require_unchanged();
  reads_ += rows.size() * (apart_bytes ? 2 : 1), misses_ += missed.size();

  std::vector<float> values(width());
  for (size_t i = 0; i < rows.size(); ++i) {
    try {
      decode(&stored[i * row_bytes], parts[i]->factor, scratch, values.data());
    } catch (const std::invalid_argument& error) {
      throw std::runtime_error("in row " + std::to_string(rows[i]) + " of the table in " +
                               files_[parts[i]->codes.file].name + ", " + error.what() + "; download the file again");
    }
    std::ranges::transform(values, out + i * width(), rounded);
  }
}

void RowReader::decode(const uint8_t* stored, float factor, std::vector<uint8_t>& scratch, float* out) const {
  if (format_.format == Format::kBf16 && format_.floats != ScaleType::kBf16) {
    for (int k = 0; k < width(); ++k)
      out[k] = format_.floats == ScaleType::kF32 ? read_at<float>(stored + 4 * k)
                                                 : half_value(read_at<uint16_t>(stored + 2 * k));
    return;
  }
  if (format_.is_gguf) {
    const GgufType& type = gguf_type(format_.format);
    scratch.resize(code_bytes_ + scale_bytes_);
    from_gguf(type, stored, width() / type.weights, scratch.data(), scratch.data() + code_bytes_);
    stored = scratch.data();
  }
  decode_row({format_.format}, {1, width(), stored, stored + code_bytes_, &factor}, 0, out);
}

void RowReader::evict() const {
  for (const File& file : files_) {
    fdatasync(file.descriptor);  // the pages of a new file would stay
    posix_fadvise(file.descriptor, 0, 0, POSIX_FADV_DONTNEED);
  }
}

}  // namespace kt
