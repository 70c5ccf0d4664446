// The one declaration of each training setting:
//
//   WHELP_SETTING(type, name, default, "help", .range = ..., ...)
//
// From it come the field of `Settings`, the flag and its help, the key in TOML, the keyword in Python and the row in
// docs/settings.md, which `make docs` writes. The type is bool, int64_t, double or std::string. What may follow the help
// is in `struct Setting` (settings_table.h), and goes in that order. A default outside the range means "not set".
//
// The default is also what a run that was stored before the setting existed resumes with, so it must change nothing.
// A setting that only one model family has is declared in that family's file.

WHELP_GROUP("Model")
WHELP_SETTING(std::string, model, "", "A model's folder, GGUF file or hub name, or a preset, which starts from scratch",
              .range = {1, 4096}, .shapes_data = true,
              .details = "Without it, a preset is chosen for the size of the data and for the device.")
WHELP_SETTING(std::string, architecture, default_architecture(), "The model family, if model does not say",
              .choices = architecture_names())
WHELP_SETTING(int64_t, layers, 1, "Number of layers (transformer blocks)", .range = {1, 256})
WHELP_SETTING(int64_t, heads, 1, "Attention heads; in a transformer they must divide the width", .range = {1, 1024})
WHELP_SETTING(int64_t, width, 1, "Hidden size: that of the embeddings and the residual stream", .range = {1, 65536})
WHELP_SETTING(int64_t, context, 1, "Context length: the tokens in a sequence", .range = {1, 1 << 20},
              .shapes_data = true,
              .details = "Each split of a text needs one token more. For fine-tuning on rows, the default holds all of "
                         "them up to 2,048 tokens and, above that, 99% of them, if the model and the memory allow.")
WHELP_SETTING(double, dropout, 0, "Dropout probability", .range = kFraction)
WHELP_SETTING(std::string, quant, "float", "With lora, the blocks that the model is frozen in; for BDH, its own format",
              .choices = {"float", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "int8", "ternary", "binary"},
              .details = "Blocks such as `q4_k_m` make it [QLoRA](fine-tuning.md#qlora). The last three are the "
                         "formats that BDH's neuron matrices are trained for.")

WHELP_GROUP("Recurrent models")
WHELP_SETTING(bool, carry_state, false, "Take each sequence in chunks, so that memory does not grow with the context",
              .details = "This is truncated backpropagation through time: gradients stop at a chunk's start.")
WHELP_SETTING(int64_t, chunk, 0, "Tokens in a chunk; by default the most, up to 256, that divide the context",
              .range = {1, 1 << 20})
WHELP_SETTING(std::string, state, "f32", "Format of the state between chunks", .choices = {"f32", "int8"})

WHELP_GROUP("Mixtures of experts")
WHELP_SETTING(double, router_aux_loss_coef, -1, "Coefficient of the load-balancing loss; from scratch 0.001 by default",
              .range = {0, 1000},
              .details = "For a trained model the default is 0 or, if its config has `output_router_logits`, the "
                         "config's own, as in transformers.")

WHELP_GROUP("LoRA")
WHELP_SETTING(int64_t, lora, 0, "LoRA rank: freeze the model and train an adapter; 0 trains all the weights",
              .range = {0, 4096})
WHELP_SETTING(double, lora_alpha, 0, "The adapter is scaled by this over its rank; by default twice the rank",
              .range = {.low = 0, .high = 1e9, .open_low = true},
              .derived = [](const Settings& s) -> SettingValue { return 2 * static_cast<double>(s.lora); })
WHELP_SETTING(std::string, lora_modules, "", "Target modules, as in q_proj,v_proj; by default all in the layers",
              .range = {1, 65536})
WHELP_SETTING(std::string, lora_layout, "", "How the experts' adapter is saved; by default for peft 0.19.1 and later",
              .choices = {"peft-0.19", "peft-0.18"}, .details = "No layout loads in both. whelp reads either.")

WHELP_GROUP("Data")
WHELP_SETTING(std::string, tokenizer, "char", "char, byte, or bpe:N to learn N tokens; by default the model's",
              .range = {1, 64}, .shapes_data = true,
              .details = "`char` makes a token of each character in the text. `byte` has 256 tokens, and takes any "
                         "bytes. `bpe:N` learns a byte-level BPE of up to N tokens, from 257, from the data.")
WHELP_SETTING(std::string, format, "auto", "File format", .choices = {kDataFormats.begin(), kDataFormats.end()},
              .on_resume = free, .shapes_data = true,
              .details = "For files whose names mislead. `quoted` and `unquoted` are for a table whose quotes are "
                         "ambiguous.")
WHELP_SETTING(std::string, encoding, "", "Text encoding, as iconv names it: utf-8, utf-16le, windows-1252 and so on",
              .on_resume = free, .shapes_data = true, .details = "By default UTF-8. A byte-order mark overrides it.")
WHELP_SETTING(bool, raw, false, "Keep byte-order marks and line ends as they are", .on_resume = free,
              .shapes_data = true)
WHELP_SETTING(bool, split_special_tokens, false, "Keep text that spells a special token as text", .on_resume = free,
              .shapes_data = true, .details = "The messages of a chat always do.")
WHELP_SETTING(std::string, columns, "", "Which columns of the rows to read, as in prompt=question,completion=answer",
              .range = {1, 4096}, .on_resume = free, .shapes_data = true)
WHELP_SETTING(std::string, system, "", "A system message for each row that has none", .range = {1, 1 << 20},
              .on_resume = free, .shapes_data = true)
WHELP_SETTING(std::string, chat_template, "", "A Jinja file in place of the model's template; none leaves prompts bare",
              .range = {1, 4096}, .on_resume = free, .shapes_data = true, .details = "The run's folder keeps a copy.")
WHELP_SETTING(std::string, template_date, "", "The day that a chat template prints; by default the run's first",
              .range = {10, 10}, .shapes_data = true, .details = "Write it as in `2026-03-09`.")
WHELP_SETTING(bool, pack, true, "Sequence packing: several rows share a sequence, and do not attend to each other",
              .details = "With `carry_state`, it must be off.")
WHELP_SETTING(std::string, val, "0.1",
              "Validation data, in place of a data set's own split: a fraction to hold out, a file or a folder",
              .range = {1, 4096}, .shapes_data = true)

WHELP_GROUP("Steps and batches")
WHELP_SETTING(int64_t, steps, 1, "Optimizer steps", .range = kCount, .on_resume = free)
WHELP_SETTING(double, epochs, 0, "In place of steps: passes over the training data", .range = kPositive,
              .on_resume = free, .details = "On a text, an epoch is as many steps as sample its number of tokens.")
WHELP_SETTING(int64_t, batch_size, 1, "Micro-batch size: the sequences that the device takes at once",
              .range = {1, 1 << 20}, .details = "A step takes `batch_size` × `grad_accum` sequences.")
WHELP_SETTING(int64_t, grad_accum, 1, "Gradient accumulation: the micro-batches that make one step",
              .range = {1, 1 << 16})
WHELP_SETTING(int64_t, seed, 1, "Random seed of the first weights, the batches, dropout and the samples",
              .range = {0, 0x1p63})

WHELP_GROUP("Optimizer")
WHELP_SETTING(std::string, optimizer, "adamw", "The optimizer", .choices = {"adamw", "sgd", "adagrad", "lamb", "muon"},
              .details = "A setting that it does not have is refused.")
WHELP_SETTING(double, lr, 1e-3, "Peak learning rate, reached after the warm-up", .range = kPositive,
              .optimizers = {{"adamw"}, {"sgd", 0.3}, {"adagrad", 0.03}, {"lamb", 0.01}, {"muon", 0.02}})
WHELP_SETTING(double, min_lr, 1e-4, "Learning rate at the end of the schedule; by default a tenth of lr",
              .range = kMagnitude, .derived = [](const Settings& s) -> SettingValue { return s.lr / 10; })
WHELP_SETTING(int64_t, warmup, 0, "Warm-up steps, over which the learning rate rises to lr", .range = kCountOrOff,
              .details = "Step *s*, counted from 0, has the learning rate `lr` · (*s* + 1) / `warmup`.")
WHELP_SETTING(std::string, schedule, "cosine", "Learning rate schedule after the warm-up",
              .choices = {"constant", "cosine", "linear"})
WHELP_SETTING(double, decay_fraction, 1, "Share of the steps after the warm-up over which the learning rate decays",
              .range = {.low = 0, .high = 1, .open_low = true},
              .details = "They are the run's last, and until then it stays at `lr` (warmup-stable-decay). The "
                         "`constant` schedule never decays.")
// SGD and Adagrad add the decay to the gradient, which 0.1 times the weights would drown.
WHELP_SETTING(double, weight_decay, 0.1, "Weight decay of the matrices and embeddings", .range = kMagnitude,
              .optimizers = {{"adamw"}, {"sgd", 0.0}, {"adagrad", 0.0}, {"lamb"}, {"muon"}})
WHELP_SETTING(bool, decay_vectors, false, "Apply weight decay to biases and the weights of norms too")
WHELP_SETTING(double, clip, 1, "Gradient clipping: the largest L2 norm of a step's gradient; 0 turns it off",
              .range = kMagnitude)
WHELP_SETTING(double, beta1, 0.9, "Decay of the gradient's running mean", .range = kFraction,
              .optimizers = {{"adamw"}, {"lamb"}, {"muon"}})
WHELP_SETTING(double, beta2, 0.999, "Decay of the squared gradient's running mean", .range = kFraction,
              .optimizers = {{"adamw"}, {"lamb"}, {"muon"}})
WHELP_SETTING(double, epsilon, 1e-8, "Added to the square root that divides the gradient", .range = {1e-30, 1e30},
              .optimizers = {{"adamw"}, {"adagrad", 1e-10}, {"lamb", 1e-6}, {"muon"}})
WHELP_SETTING(bool, raw_epsilon, false, "Add epsilon before the bias correction", .optimizers = {{"adamw"}, {"muon"}})
WHELP_SETTING(double, momentum, 0.9, "Momentum factor", .range = kFraction, .optimizers = {{"sgd"}, {"muon", 0.95}})
WHELP_SETTING(double, dampening, 0, "Fraction of a gradient that the momentum leaves out", .range = kFraction,
              .optimizers = {{"sgd"}})
WHELP_SETTING(bool, nesterov, false, "Nesterov momentum", .optimizers = {{"sgd"}, {"muon", true}})
WHELP_SETTING(int64_t, ns_steps, 5, "Newton-Schulz iterations", .range = {1, 99}, .optimizers = {{"muon"}})
WHELP_SETTING(double, adamw_lr, 1e-3, "Learning rate of the embeddings and vectors, which Muon leaves to AdamW",
              .range = kMagnitude, .optimizers = {{"muon"}})

WHELP_GROUP("Validation, checkpoints and samples")
WHELP_SETTING(int64_t, eval_every, 250, "Steps between validations", .range = kCount)
WHELP_SETTING(int64_t, eval_tokens, 1'000'000, "Most tokens that a validation scores; 0 means all", .range = {0, 1e15},
              .details = "They are the first of its data.")
WHELP_SETTING(std::string, keep, "best", "Which validated model the run's folder holds", .choices = {"best", "last"},
              .details = "The default is `last` when there are too few rows to hold any out.")
WHELP_SETTING(int64_t, patience, 0, "Early stopping: end after this many validations with no new best; 0 means never",
              .range = kCountOrOff, .on_resume = free)
WHELP_SETTING(int64_t, save_every, 250, "Steps between checkpoints; 0 saves only at the end", .range = kCountOrOff,
              .on_resume = free, .details = "An interrupt always saves one.")
WHELP_SETTING(int64_t, sample_every, 500, "Steps between samples; 0 means none", .range = kCountOrOff,
              .on_resume = free, .details = "There is one more at the end.")
WHELP_SETTING(int64_t, sample_tokens, 200, "Tokens in a sample", .range = {1, 100'000}, .on_resume = free)
WHELP_SETTING(std::string, sample_prompt, "", "The text that samples continue; on chats, a user's message",
              .range = {0, 1000}, .on_resume = free,
              .details = "On rows, the default is the prompt of a validation row.")

// Inference has those of DeviceChoice too, which therefore holds their types and defaults.
WHELP_GROUP("Device")
WHELP_DEVICE_SETTING(device, "auto, cpu, cuda[:N], webgpu[:N] or reference", .on_resume = free)
WHELP_DEVICE_SETTING(precision, "auto, f32, bf16, f16 or fp8", .on_resume = free,
                     .details = "Training is in mixed precision: master weights and the optimizer's state stay f32.")
WHELP_SETTING(double, loss_scale, LossScaling{}.initial_scale, "In f16: the first loss scale, which an overflow halves",
              .range = {1, 0x1p24}, .on_resume = free, .details = "A scale in the checkpoint takes its place.")
WHELP_SETTING(int64_t, loss_scale_interval, LossScaling{}.growth_interval,
              "In f16: steps with no overflow that double the loss scale", .range = kCount, .on_resume = free)
WHELP_DEVICE_SETTING(threads, "CPU threads; 0 means all cores", .range = {0, 1024}, .on_resume = free)
WHELP_SETTING(double, max_memory, 0, "GiB of the device's memory to stay within; 0 means all that is free",
              .range = {0, 1e6}, .on_resume = free)
WHELP_SETTING(bool, recompute, false, "Gradient checkpointing for every layer, not only as memory demands",
              .on_resume = free)
WHELP_DEVICE_SETTING(deterministic, "Give the same bits on every run, at some cost in speed on a GPU",
                     .on_resume = free, .details = "A CPU always gives them.")
WHELP_DEVICE_SETTING(portable, "Leave out the kernels for particular chips", .on_resume = free)

#undef WHELP_GROUP
#undef WHELP_SETTING
#undef WHELP_DEVICE_SETTING
