#include "server/completion.h"

#include <fmt/format.h>

#include <chrono>
#include <deque>
#include <random>

#include "generation_flags.h"
#include "server/exchange.h"
#include "server/logprobs.h"

namespace whelp::app {
namespace {

const GenerateOptions& prompt_of(const Job& job, int64_t choice) {
  return job.prompts[static_cast<size_t>(choice / job.samples)];
}

/// Writes one choice: whole, or as the parts of a stream.
class ChoiceWriter {
 public:
  ChoiceWriter(const Job& job, int64_t index) : job_(&job), index_(index) {}

  [[nodiscard]] bool has_news(const Generation& generation) const {
    return generation.text.size() > bytes_written_ || (job_->logprobs && generation.scores.size() > scores_written_);
  }

  /// What has been generated since the last call.
  Reply write(const Generation& generation, bool ended) {
    std::string text = generation.text.substr(bytes_written_);
    const auto scores = std::span(generation.scores).subspan(scores_written_);
    Reply choice = {{"index", index_}};
    if (job_->endpoint == Endpoint::chat) {
      write_chat(choice, std::move(text), scores);
    } else {
      write_completion(choice, text, scores, generation.prompt_scores);
    }
    choice["finish_reason"] = ended ? Reply(finish_reason(generation.finish)) : Reply();

    started_ = true;
    bytes_written_ = generation.text.size();
    scores_written_ = generation.scores.size();
    return choice;
  }

 private:
  void write_chat(Reply& choice, std::string text, std::span<const ScoredToken> scores) const {
    Reply& message = choice[job_->stream ? "delta" : "message"] = Reply::object();
    if (!started_) message["role"] = "assistant";
    if (!started_ || !text.empty()) message["content"] = std::move(text);
    if (!started_) message["refusal"] = nullptr;
    choice["logprobs"] = job_->logprobs ? chat_logprobs(scores) : Reply();
  }

  void write_completion(Reply& choice, const std::string& text, std::span<const ScoredToken> scores,
                        std::span<const ScoredToken> prompt_scores) {
    Reply logprobs = job_->logprobs ? completion_logprobs() : Reply();
    choice["text"] = job_->echo && !started_ ? echo(prompt_scores, logprobs) + text : text;
    if (job_->logprobs) {
      for (const ScoredToken& token : scores) add_completion_logprob(logprobs, token, characters_.add(token.bytes));
    }
    choice["logprobs"] = std::move(logprobs);
  }

  /// Returns the text of the prompt.
  std::string echo(std::span<const ScoredToken> tokens, Reply& logprobs) {
    const GenerateOptions& options = prompt_of(*job_, index_);
    std::string prompt = options.prompt;
    if (!options.prompt_ids.empty()) {
      for (const ScoredToken& token : tokens) prompt += token.bytes;
    }
    if (job_->logprobs) {
      const std::vector<int64_t> offsets = prompt_offsets(prompt, tokens);
      for (size_t i = 0; i < tokens.size(); ++i) add_completion_logprob(logprobs, tokens[i], offsets[i]);
      // A character that the prompt leaves unfinished stays so: the continuation is decoded alone.
      characters_.add(prompt);
      characters_ = CharacterCounter(characters_.count());
    }
    return prompt;
  }

  const Job* job_;
  int64_t index_;
  bool started_ = false;
  size_t bytes_written_ = 0;
  size_t scores_written_ = 0;
  CharacterCounter characters_;
};

}  // namespace

Reply Completer::complete(const Job& job, const HasLeft& has_left) const {
  Reply reply = envelope(job);
  Reply usage = generate(job, has_left, [&](int64_t index, const Generation& generation, bool ended) {
    if (ended) reply["choices"].push_back(ChoiceWriter(job, index).write(generation, true));
  });
  reply["usage"] = std::move(usage);
  return reply;
}

void Completer::stream(const Job& job, const HasLeft& has_left,
                       const std::function<void(const Reply&)>& on_chunk) const {
  Reply chunk = envelope(job);
  if (job.stream_usage) chunk["usage"] = nullptr;
  ChoiceWriter writer(job, 0);
  Reply usage = generate(job, has_left, [&](int64_t index, const Generation& generation, bool ended) {
    if (!ended && !writer.has_news(generation)) return;
    chunk["choices"][0] = writer.write(generation, ended);
    on_chunk(chunk);
    if (ended) writer = ChoiceWriter(job, index + 1);
  });
  if (job.stream_usage) {
    chunk["choices"].clear();
    chunk["usage"] = std::move(usage);
    on_chunk(chunk);
  }
}

Reply Completer::generate(const Job& job, const HasLeft& has_left, const Progress& on_progress) const {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  // The oldest is read, while the others run on in the same batch.
  std::deque<GenerationStream> under_way;
  int64_t started = 0;
  for (int64_t index = 0; index < job.choices(); ++index) {
    for (; started < std::min(index + most_under_way_, job.choices()); ++started) {
      GenerateOptions options = prompt_of(job, started);
      if (options.seed) *options.seed += static_cast<uint64_t>(started % job.samples);
      under_way.push_back(model_->stream(options));
    }
    GenerationStream& oldest = under_way.front();
    while (oldest.next()) {
      if (has_left()) throw HttpError(503, "the server is stopping, or the client has closed its connection");
      on_progress(index, oldest.so_far(), false);
    }

    const Generation& generation = oldest.so_far();
    on_progress(index, generation, true);
    completion_tokens += std::ssize(generation.ids);
    if (index % job.samples == 0) {
      prompt_tokens += generation.prompt_tokens;
      cached_tokens += generation.reused_tokens;
    }
    under_way.pop_front();
  }
  return {{"prompt_tokens", prompt_tokens},
          {"completion_tokens", completion_tokens},
          {"total_tokens", prompt_tokens + completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", cached_tokens}}}};
}

Reply Completer::envelope(const Job& job) const {
  const bool chat = job.endpoint == Endpoint::chat;
  const std::string_view chat_object = job.stream ? "chat.completion.chunk" : "chat.completion";
  std::random_device entropy;
  return {{"id", fmt::format("{}-{:08x}{:08x}{:08x}", chat ? "chatcmpl" : "cmpl", entropy(), entropy(), entropy())},
          {"object", chat ? chat_object : "text_completion"},
          {"created", unix_time()},
          {"model", model_name_},
          {"choices", Reply::array()}};
}

int64_t unix_time() {
  return std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace whelp::app
