#include <drawbar/abi/base.h>

#include <CLI/CLI.hpp>
#include <cmath>

#include "cli/commands.hpp"
#include "conformance/conform.hpp"
#include "drawbar/error.hpp"
#include "drawbar/packages.hpp"
#include "drawbar/plugins.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"
#include "launcher/launcher.hpp"
#include "os/openmp_marker.hpp"
#include "train/request.hpp"

namespace drawbar::cli {
namespace {

// What the chosen command does, once its options are read.
using Action = std::function<int()>;

CLI::Option* add_ranks(CLI::App& command, auto& ranks, const std::string& help) {
  return command.add_option("--ranks", ranks, help)->check(CLI::Range(1, launcher::most_local_ranks));
}

// DeepSpeed's launcher and torch.distributed.launch pass this flag. It is ignored, since they also set LOCAL_RANK.
void accept_local_rank(CLI::App& command) { command.add_option("--local_rank,--local-rank")->group(""); }

CLI::Range counts() { return {int64_t{1}, int64_t{1'000'000'000}}; }

void add_seed(CLI::App& command, int64_t& seed, const std::string& help) {
  command.add_option("--seed", seed, help)->check(CLI::Range(int64_t{0}, int64_t{UINT32_MAX}))->capture_default_str();
}

// CLI11's own ranges let a NaN through.
std::string unless_finite_and_not_negative(const std::string& text) {
  const double number = std::strtod(text.c_str(), nullptr);
  return std::isfinite(number) && number >= 0 ? "" : "write a number of 0 or more";
}

void add_config_options(CLI::App& command, train::ConfigRequest& request) {
  command.add_option("--steps", request.steps, "Optimizer steps")->check(counts())->capture_default_str();
  command.add_option("--lr", request.learning_rate, "The learning rate")->check(unless_finite_and_not_negative);
  command.add_option("--batch", request.batch, "Samples in a step, on all ranks together")->check(counts());
  command.add_option("--micro-batch", request.micro_batch, "Samples that a rank takes at once")->check(counts());
  command
      .add_option_function<std::string>(
          "--set", [&](const std::string& item) { request.overrides.push_back(item); },
          "Change one key of the config; repeatable")
      ->type_name("KEY.PATH=VALUE")
      ->trigger_on_parse();
  command.add_flag("--strict", request.is_strict, "Treat warnings about the config as errors");
}

CLI::Option* add_context(CLI::App& command, std::optional<int64_t>& context) {
  return command.add_option("--context", context, "Tokens in a sample; the model's own by default")
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 20));
}

void add_text_options(CLI::App& command, train::DataRequest& request) {
  command.add_option("--data", request.data, "A text, JSON lines, a folder of those, or a .bin or .npy file of tokens")
      ->type_name("PATH");
  command.add_option("--token-type", request.token_type, "What the data holds, if its name does not tell")
      ->check(CLI::IsMember({"text", "jsonl", "uint16", "uint32", "uint64"}));
  command.add_option("--text-field", request.text_field, "The key of the text in JSON lines")->capture_default_str();
  command.add_option("--model", request.model, "small, small-moe, medium, gpt2, or a Hugging Face GPT-2 folder")
      ->type_name("PRESET_OR_DIR")
      ->capture_default_str();
}

void add_data_options(CLI::App& command, train::DataRequest& request) {
  add_text_options(command, request);
  command.add_option("--val-data", request.validation_data, "Data to validate on; else the last tenth of --data")
      ->type_name("PATH");
  add_context(command, request.context);
}

Action define_train(CLI::App& command) {
  const auto request = std::make_shared<train::Request>();
  command.add_option("CONFIG", request->config, "A DeepSpeed config; without one, AdamW under ZeRO-2");
  add_data_options(command, *request);
  add_ranks(command, request->ranks, "Processes to train on: 1 with a CONFIG, else 2");
  accept_local_rank(command);
  add_seed(command, request->seed, "For fresh weights, the data order and dropout");
  command.add_flag("--no-shuffle", request->keeps_order, "Take the samples in file order");
  add_config_options(command, *request);
  command.add_option("--epochs", request->epochs, "Passes over the data, in place of --steps")
      ->check(unless_finite_and_not_negative)
      ->excludes("--steps");
  command
      .add_option_function<std::string>(
          "--device", [request](const std::string& name) { request->overrides.push_back("device=" + name); },
          "What to train on; by default GPUs, if there are any")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  command.add_option("--metrics", request->metrics, "Write one line of JSON for each step")->type_name("FILE");
  command.add_option("--trace", request->trace, "Write a Chrome trace of all ranks")->type_name("FILE");
  command.add_option("--eval-every", request->evaluate_every, "Also validate every N steps")->check(counts());
  command.add_flag("--no-eval", request->skips_evaluation, "Do not validate after the last step");
  CLI::Option* out = command.add_option("--out", request->out, "The folder for checkpoints; the last step is saved")
                         ->type_name("RUN_DIR");
  command.add_option("--save-every", request->save_every, "Also save every N steps")->check(counts())->needs(out);
  command.add_option("--keep", request->keep, "Checkpoints to keep: 3, or as many as before the resume; 0 is all")
      ->check(CLI::NonNegativeNumber)
      ->needs(out);
  command.add_flag("--resume", request->resumes, "Go on from the latest checkpoint in --out, if there is one")
      ->needs(out);
  command.add_option("--resume-from", request->resume_from, "Go on from the checkpoint of this step")
      ->type_name("STEP")
      ->needs(out);
  return [request] { return train::run(*request); };
}

Action define_check(CLI::App& command) {
  const auto request = std::make_shared<CheckRequest>();
  command.add_option("CONFIG", request->config, "A DeepSpeed config");
  CLI::Option* model =
      command.add_option("--model", request->model, "Estimate the memory that `train` needs for this model")
          ->type_name("PRESET_OR_DIR");
  add_context(command, request->context)->needs(model);
  command.add_option("--ranks", request->ranks, "Ranks that the batch is divided among")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  add_config_options(command, *request);
  return [request] { return check(*request); };
}

Action define_analyze(CLI::App& command) {
  const auto request = std::make_shared<AnalyzeRequest>();
  add_data_options(command, *request);
  command.add_option("--out", request->out, "The folder for the index files")->type_name("DIR")->required();
  command.add_option("--metric", request->metrics, "Only this one; repeatable")->check(CLI::IsMember(request->metrics));
  command.add_option("--separator", request->separator,
                     "The token that ends a line or document, for length; else a line feed's");
  return [request] { return analyze(*request); };
}

void add_checkpoint_choice(CLI::App& command, CheckpointChoice& choice) {
  command.add_option("DIR", choice.run, "A run's folder or one checkpoint, of Drawbar or DeepSpeed")->required();
  command.add_option("--step", choice.step, "The checkpoint of this step, instead of the latest");
  command.add_option("--tag", choice.tag, "The checkpoint with this tag, instead of the latest");
}

Action define_checkpoints(CLI::App& command) {
  const auto choice = std::make_shared<CheckpointChoice>();
  add_checkpoint_choice(command, *choice);
  const CLI::Option* show = command.add_flag("--show", "Show one checkpoint's tensors and state");
  return [choice, show] { return checkpoints(*choice, show->count() > 0 || choice->step || !choice->tag.empty()); };
}

Action define_export(CLI::App& command) {
  const auto request = std::make_shared<ExportRequest>();
  add_checkpoint_choice(command, *request);
  command.add_option("OUT", request->folder, "The folder to write")->required();
  command.add_option("--format", request->format, "The weights alone, or all that DeepSpeed needs to resume")
      ->check(CLI::IsMember({"safetensors", "deepspeed"}))
      ->capture_default_str();
  const std::map<std::string, std::string> types{{"fp32", "float32"}, {"bf16", "bfloat16"}, {"fp16", "float16"}};
  command.add_option("--dtype", request->type, "The type of the weights")
      ->transform(CLI::CheckedTransformer(types))
      ->capture_default_str();
  return [request] { return export_model(*request); };
}

Action define_tokenize(CLI::App& command) {
  const auto request = std::make_shared<TokenizeRequest>();
  add_text_options(command, *request);
  command.get_option("--data")->required();
  command.add_option("--out", request->out, "The .bin file to write")->type_name("FILE")->required();
  return [request] { return tokenize(*request); };
}

Action define_sample(CLI::App& command) {
  const auto request = std::make_shared<SampleRequest>();
  command.add_option("MODEL_DIR", request->model, "A Hugging Face GPT-2 folder, such as an export")->required();
  command.add_option("--prompt", request->prompt, "The text to go on from")->required();
  command.add_option("--tokens", request->tokens, "How many to add, at most")->check(counts())->capture_default_str();
  command.add_option("--temperature", request->temperature, "Lower is tamer; 0 takes the likeliest token")
      ->check(unless_finite_and_not_negative)
      ->capture_default_str();
  command.add_option("--top-k", request->top_k, "Draw among this many of the likeliest tokens; 0 is all")
      ->check(CLI::Range(int64_t{0}, INT64_MAX))
      ->capture_default_str();
  add_seed(command, request->seed, "For the draws");
  return [request] { return sample(*request); };
}

Action define_schema(CLI::App& command) {
  const CLI::Option* markdown = command.add_flag("--markdown", "Print a reference for people instead");
  return [markdown] { return schema(markdown->count() > 0); };
}

// The program is read from the unparsed arguments, since a CLI11 option would split an argument like [1,2] into a list.
std::vector<std::string> program_of(const CLI::App& command) {
  std::vector<std::string> words = command.remaining();
  if (!words.empty() && words.front() == "--") words.erase(words.begin());
  if (words.empty()) throw InputError("no program is given; write: " + command.get_usage());
  return words;
}

Action define_launch(CLI::App& command) {
  const auto ranks = std::make_shared<int>(1);
  add_ranks(command, *ranks, "Processes to start")->required();
  command.prefix_command()->usage("drawbar launch --ranks N -- PROGRAM ARGS...");
  return [ranks, &command] { return launcher::conclude(launcher::run_command(*ranks, program_of(command))); };
}

Action define_as_deepspeed(CLI::App& command) {
  command.prefix_command()->usage("drawbar as-deepspeed PROGRAM ARGS...");
  return [&command] { return as_deepspeed(program_of(command)); };
}

Action define_verify(CLI::App& command) {
  const auto request = std::make_shared<VerifyRequest>();
  command.add_option("--steps", request->steps, "How many updates to check")->check(counts())->capture_default_str();
  command.add_option("--json", request->json, "Also write the verdict as JSON")->type_name("FILE");
  command.prefix_command()->usage("drawbar verify [--steps N] [--json FILE] PROGRAM ARGS...");
  return [request, &command] { return verify(*request, program_of(command)); };
}

Action define_plan(CLI::App& command) {
  const auto request = std::make_shared<PlanRequest>();
  command.add_option("MODEL", request->model, "A name on the Hugging Face Hub, or a folder with a config.json")
      ->required();
  command.add_option("--ranks", request->ranks, "Ranks to train on")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  command.add_option("--hosts", request->hosts, "Hosts that those ranks are on")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  command
      .add_option("--memory", request->memory, "What a rank may take, such as 1.5GB; else its share of what is free")
      ->type_name("SIZE");
  command.add_option("--tokens", request->tokens, "Tokens in the longest sample")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  command.add_option("--batch", request->batch, "Samples in a step, on all ranks; else the config's, or 1 a rank")
      ->check(CLI::Range(1, 1 << 20));
  command.add_option("--config", request->config, "A DeepSpeed config to start from")->type_name("FILE");
  command.add_option("--lora", request->lora_rank, "Train only adapters of this rank, on all linear layers")
      ->check(CLI::Range(1, 1 << 16));
  command.add_flag("--4bit", request->is_4_bit, "The base is quantized by bitsandbytes")->needs("--lora");
  command.add_option("--dtype", request->dtype, "The model's type, if not that of its config.json")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  command.add_flag("--gpu", request->is_on_gpu, "The memory is that of a GPU");
  command.add_option("--nvme-path", request->nvme_path, "The folder to offload to, if that is needed")
      ->type_name("DIR");
  return [request] { return plan(*request); };
}

Action define_plugins(CLI::App& command) {
  const auto name = std::make_shared<std::optional<std::string>>();
  command.add_option("NAME", *name, "Show this plugin's options");
  return [name] { return plugins(*name); };
}

Action define_new_plugin(CLI::App& command) {
  const auto request = std::make_shared<NewPluginRequest>();
  command.add_option("KIND", request->kind, "One of " + util::listed(plugin_kinds()))->required();
  command.add_option("NAME", request->name, "Its name in configs, of a-z, 0-9 and _")->required();
  command.add_option("DIR", request->folder, "The folder to write it into")->required();
  CLI::Option* cuda = command.add_flag("--cuda", request->is_cuda, "Write an optimizer with a kernel for GPUs");
  command.add_flag("--python", request->is_python, "Write an optimizer as a class of PyTorch's")->excludes(cuda);
  return [request] { return new_plugin(*request); };
}

Action define_conform(CLI::App& command) {
  const auto request = std::make_shared<conformance::Request>();
  command.add_option("NAME_OR_FILE", request->name_or_file,
                     "A plugin's name or .so file, or an optimizer's MODULE:CLASS");
  command.add_option("--params", request->params, "The plugin's options")->type_name("JSON");
  command.add_option("--against", request->against, "Also compare an optimizer with this one")
      ->type_name("NAME_OR_FILE");
  command.add_option("--vectors", request->vectors, "Also compare an optimizer with these reference values")
      ->type_name("FILE");
  const auto add_report = [&](const char* flag, std::optional<std::filesystem::path>& file, const char* help) {
    command
        .add_option_function<std::string>(
            flag, [&file](const std::string& name) { file = name == "-" ? "" : name; }, help)
        ->expected(0, 1)
        ->type_name("[FILE]");
  };
  add_report("--json", request->json, "Write the results as JSON, to stdout or a file");
  add_report("--junit", request->junit, "Write the results as JUnit XML, to stdout or a file");
  command.add_option("--only", request->only, "Run just this check, after the first two; repeatable")
      ->allow_extra_args(false);
  command.add_option("--timeout", request->timeout, "Seconds without a step after which a check counts as hung")
      ->check(CLI::Range(0.1, 86400.0))
      ->capture_default_str();
  return [request] {
    // In `conform --json NAME`, the flag has taken the plugin for its file.
    for (auto* file : {&request->json, &request->junit}) {
      if (request->name_or_file.empty() && *file) request->name_or_file = std::exchange(**file, "");
    }
    if (request->name_or_file.empty()) throw InputError("no plugin is given; see `drawbar conform --help`");
    return conformance::run(*request);
  };
}

int run(int argc, char** argv) {
  CLI::App app("Trains LibTorch models on many ranks from a DeepSpeed JSON config.", "drawbar");
  app.set_version_flag("--version", "drawbar " DRAWBAR_VERSION ", plugin ABI " + std::to_string(DRAWBAR_ABI_MAJOR) +
                                        "." + std::to_string(DRAWBAR_ABI_MINOR));
  app.require_subcommand(0, 1);
  accept_local_rank(app);
  std::map<const CLI::App*, Action> actions;
  const auto add = [&](const char* name, const char* help, Action (*define)(CLI::App&)) {
    CLI::App* command = app.add_subcommand(name, help);
    actions[command] = define(*command);
    // An unset shell variable must not pass for an option that was left out.
    for (CLI::Option* option : command->get_options([](const CLI::Option* one) { return one->get_expected_min() > 0; }))
      option->check([](const std::string& value) { return value.empty() ? "the value is empty" : ""; });
  };
  add("train", "Train a language model", define_train);
  add("check", "Check a config, and print it resolved", define_check);
  add("plan", "Print the fastest config that fits a memory budget", define_plan);
  add("schema", "Print a JSON Schema of the config, for editors", define_schema);
  add("tokenize", "Write a corpus as a file of tokens", define_tokenize);
  add("analyze", "Index the samples of a corpus by difficulty, for a curriculum", define_analyze);
  add("checkpoints", "List the checkpoints of a run, or show one", define_checkpoints);
  add("export", "Write a checkpoint as a Hugging Face model folder, or for DeepSpeed", define_export);
  add("sample", "Generate text with a model", define_sample);
  add("launch", "Run your own program on several ranks", define_launch);
  add("as-deepspeed", "Run a DeepSpeed job on Drawbar", define_as_deepspeed);
  add("verify", "Check a job's first steps against plain PyTorch", define_verify);
  add("plugins", "List the plugins, or show one's options", define_plugins);
  add("new-plugin", "Write a working plugin to start from", define_new_plugin);
  add("conform", "Run the conformance tests on a plugin", define_conform);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request_for_help) {
    return app.exit(request_for_help);
  } catch (const CLI::ParseError& error) {
    const std::string command = app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
    throw InputError(std::string(error.what()) + "; see `drawbar " + command + "--help`");
  }
  if (app.get_subcommands().empty()) throw InputError("no command is given\n\n" + app.help());
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (app.got_subcommand("conform") && !packages().describe_class &&
      std::ranges::any_of(words, conformance::is_class_reference))
    run_again_in_python(words);
  const int status = actions.at(app.get_subcommands()[0])();
  if (!std::cout.flush()) throw Error("cannot write to the standard output");
  return status;
}

}  // namespace
}  // namespace drawbar::cli

int main(int argc, char** argv) {
  drawbar::util::reserve_standard_streams();
  drawbar::os::remove_openmp_marker(getpid());  // that of the Python which this process has been
  try {
    return drawbar::cli::run(argc, argv);
  } catch (...) {
    return drawbar::util::report_failure(std::current_exception());
  }
}
