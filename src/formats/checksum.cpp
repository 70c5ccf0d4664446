#include "formats/checksum.h"

#include <zlib.h>

namespace whelp {

uint32_t crc32_of(std::string_view bytes, uint32_t before) {
  if (bytes.empty()) return before;  // zlib starts afresh at a null pointer
  return static_cast<uint32_t>(crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

}  // namespace whelp
