#include "whelp/settings.h"

#include "bindings.h"
#include "conversions.h"

namespace whelp::python {
namespace {

nb::list describe_settings() {
  nb::list records;
  for (const SettingInfo& info : training_settings()) {
    records.append(record(Field{"name", info.name}, Field{"group", info.group}, Field{"help", info.help},
                          Field{"description", info.description}, Field{"accepted_values", info.accepted_values},
                          Field{"default_value", info.default_value},
                          Field{"may_change_on_resume", info.may_change_on_resume}));
  }
  return records;
}

}  // namespace

void bind_settings(nb::module_& module) { module.def("training_settings", describe_settings); }

}  // namespace whelp::python
