#include "weights/source.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "io/messages.h"

namespace whelp {

void TensorSource::check(std::span<const Parameter> parameters) const {
  const Names named = names();
  const std::vector<std::string> present = keys();
  std::set<std::string> claimed;
  for (const Parameter& parameter : parameters) {
    for (Entry& entry : entries_for(parameter)) {
      if (!std::ranges::binary_search(present, entry.key)) {
        refuse("{} has no tensor {}, which {} calls for{}", named.file, quote(entry.key), named.config,
               entry.key == kHeadKey ? " unless tie_word_embeddings is true" : "");
      }
      const TensorType found = type(entry.key);
      if (is_float(entry.type.dtype) && (is_float(found.dtype) || is_blocks(found.dtype)))
        entry.type.dtype = found.dtype;
      if (found != entry.type) {
        refuse("{}: tensor {} is {}, but {} calls for {}", named.file, quote(entry.key), found, named.config,
               entry.type);
      }
      claimed.insert(std::move(entry.key));
    }
  }
  for (const std::string& key : present) {
    if (claimed.contains(key) || is_spare(key, parameters)) continue;
    refuse("{} has a tensor {}, for which {} has no place", named.file, quote(key), named.config);
  }
  check_contents(parameters);
}

TensorToWrite unchanged(const SafetensorsFile& file, const std::string& key) {
  const TensorView view = file.view(key);
  return {key, view.type, [view] { return HostTensor{view.type, {view.bytes.begin(), view.bytes.end()}}; }};
}

}  // namespace whelp
