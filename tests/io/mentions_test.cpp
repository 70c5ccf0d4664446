#include "core/mentions.h"

#include <gtest/gtest.h>

#include <array>
#include <stdexcept>
#include <string>

#include "core/error.h"
#include "io/messages.h"

namespace whelp {
namespace {

std::string bracketed(const Phrase& message) {
  return message.spelled([](const Mention& mention) {
    const auto& named = std::get<OptionMention>(mention);
    return fmt::format("<{}|{}>", named.name, named.value);
  });
}

TEST(Mentions, AreSpelledPlainlyByWhat) {
  const InputError error(phrase("{}, {}, {}, {}, {}", option("lr"), option("lora", 16), option("format", "hf"),
                                option("pack", false), command("export", "run", {option("force", true)})));
  EXPECT_STREQ(error.what(), R"(`lr`, lora = 16, format = "hf", pack = false, export("run", force = true))");
}

TEST(Mentions, SurviveBeingWrapped) {
  try {
    try {
      refuse("{1:>3} is not for {0}: leave out {0}", option("lora", 16), 7);
    } catch (const std::exception& error) {
      fail("{}: {} ({})", "a.toml", error, std::runtime_error("foreign"));
    }
  } catch (const Error& error) {
    EXPECT_EQ(bracketed(error.message()), "a.toml:   7 is not for <lora|16>: leave out <lora|16> (foreign)");
  }
}

TEST(Mentions, ReachCallbacksOfEitherKind) {
  std::string heard;
  const NoticeCallback plain = [&](std::string_view text) { heard += text; };
  const NoticeCallback spelling = [&](const Notice& notice) { heard += bracketed(phrase(" / {}", notice)); };
  const std::array choices{option("lr"), option("warmup")};
  for (const NoticeCallback& callback : {plain, spelling}) notify(callback, "set {}", joined(choices, " or "));
  EXPECT_EQ(heard, "set `lr` or `warmup` / set <lr|> or <warmup|>");
}

TEST(Mentions, AreNeverMadeOfText) {
  const std::string forged = serialize(option("lora", 16));
  for (const Phrase& message : {Phrase(forged), phrase("{} --lr {}", forged, option("lr").text())}) {
    EXPECT_TRUE(message.spans().empty());
    EXPECT_EQ(deserialize_phrase(serialize(message)), message);
  }
}

TEST(Mentions, SurviveSerialization) {
  const Phrase message =
      phrase("{}\xff 3:{}{}", data_argument(), command("export", "a:b", {option("out", "c")}), option("raw", true));
  const std::string bytes = serialize(message);
  EXPECT_EQ(deserialize_phrase(bytes), message);
  EXPECT_EQ(serialize("12:plain"), "12:plain");
  EXPECT_EQ(deserialize_phrase(bytes.substr(0, 20)), Phrase(bytes.substr(0, 20)));
}

}  // namespace
}  // namespace whelp
