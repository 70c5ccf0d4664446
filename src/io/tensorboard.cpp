#include "io/tensorboard.h"

#include <fmt/format.h>

#include <array>
#include <bit>

// Event messages in protobuf's encoding, each framed as a TFRecord. The field numbers are those of TensorBoard's
// event.proto and summary.proto.

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kNamePrefix = "events.out.tfevents.";
constexpr std::string_view kNameSuffix = ".whelp";
constexpr size_t kMaxUnwrittenBytes = 1 << 16;

enum EventField : uint8_t { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
enum SummaryField : uint8_t { kValue = 1 };
enum ValueField : uint8_t { kTag = 1, kSimpleValue = 2 };
enum SessionLogField : uint8_t { kStatus = 1 };
constexpr uint64_t kSessionStart = 1;

template <typename Unsigned>
std::string little_endian(Unsigned value) {
  std::string bytes;
  for (size_t i = 0; i < sizeof value; ++i) bytes += static_cast<char>(value >> (8 * i));
  return bytes;
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

// A field starts with its number and, in the lowest three bits, how its value is encoded.
std::string field(uint64_t number, uint64_t value) { return varint(number << 3) + varint(value); }
std::string field(uint64_t number, double value) {
  return varint(number << 3 | 1) + little_endian(std::bit_cast<uint64_t>(value));
}
std::string field(uint64_t number, std::string_view bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()).append(bytes);
}
std::string field(uint64_t number, float value) {
  return varint(number << 3 | 5) + little_endian(std::bit_cast<uint32_t>(value));
}

constexpr std::array<uint32_t, 256> kCrc32cTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82f63b78U : 0);
    table[byte] = crc;
  }
  return table;
}();

/// The bytes, and their CRC-32C with TFRecord's mask.
std::string checked(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = (crc >> 8) ^ kCrc32cTable[(crc ^ static_cast<uint8_t>(byte)) & 0xff];
  return std::string(bytes) + little_endian(std::rotr(~crc, 15) + 0xa282ead8U);
}

fs::path make_room(const fs::path& folder, double time) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(kNamePrefix) || !name.ends_with(kNameSuffix)) continue;
    // The last one is only emptied: TensorBoard's reader in Python never gets past a file that vanishes under it.
    if (fs::is_empty(entry.path())) {
      fs::remove(entry.path());
    } else {
      write_file(entry.path(), "");
    }
  }
  return folder / fmt::format("{}{:.3f}{}", kNamePrefix, time, kNameSuffix);
}

}  // namespace

EventFile::EventFile(const fs::path& folder, double time) : file_(make_room(folder, time), 0) {
  add_record(field(kWallTime, time) + field(kFileVersion, "brain.Event:2"));
  // A start at step 0 makes a TensorBoard that is running forget the earlier file.
  add_record(field(kWallTime, time) + field(kSessionLog, field(kStatus, kSessionStart)));
}

void EventFile::add(int64_t step, double time, std::span<const ScalarSummary> scalars) {
  std::string summary;
  for (const auto& [name, value] : scalars) summary += field(kValue, field(kTag, name) + field(kSimpleValue, value));
  add_record(field(kWallTime, time) + field(kStep, static_cast<uint64_t>(step)) + field(kSummary, summary));
  if (unwritten_.size() > kMaxUnwrittenBytes) flush();
}

void EventFile::flush() { file_.append(std::exchange(unwritten_, {})); }

void EventFile::add_record(std::string_view event) {
  unwritten_ += checked(little_endian(uint64_t{event.size()})) + checked(event);
}

}  // namespace whelp
