#include <boost/property_tree/ptree.hpp>
#include <boost/property_tree/xml_parser.hpp>
#include <set>

#include "support/runs.hpp"

namespace drawbar::test::broken_test {
namespace {

using Json = nlohmann::json;

struct Fault {
  const char* name;
  const char* check;  // the conformance check that must fail
  const char* detail = "";
  const char* fix = "";
};

std::string broken(const std::string& kind) {
  const bool is_optimizers_name = kind == "extended" || kind == "scratchy";
  return "'" + (build_folder() / "broken" / (is_optimizers_name ? "optimizer_" + kind : kind + "_broken")).string() +
         ".so'";
}

Json conform(const Scratch& scratch, const std::string& kind, const std::string& fault, const std::string& only = "") {
  const std::set<std::string> hangs{"hang",         "waits_in_backward", "no_groups",
                                    "own_rounding", "blocking_start",    "waits_for_the_dead"};
  const Result result =
      scratch.run("FAULT=" + fault + " drawbar conform --json " + broken(kind) +
                  (only.empty() ? "" : " --only " + only) + (hangs.contains(fault) ? " --timeout 10" : ""));
  const Json report = Json::parse(result.out);
  CHECK(report["passed"] == (result.status == 0));
  return report;
}

// Checks that the plugin passes without a fault, and that each fault fails its check. Returns the checks that no fault
// has made fail.
std::set<std::string> unproven(const std::string& kind, const std::vector<Fault>& faults) {
  const Scratch scratch;
  const Json sound = conform(scratch, kind, "none");
  REQUIRE_MESSAGE(sound["passed"] == true, sound.dump(1));
  std::set<std::string> proven{"descriptor", "exports"};
  for (const Fault& fault : faults) {
    INFO(kind, " with the fault ", std::string(fault.name));
    const Json report = conform(scratch, kind, fault.name, fault.check);
    const auto check =
        std::ranges::find(report["checks"], fault.check, [](const Json& entry) { return entry["name"]; });
    REQUIRE(check != report["checks"].end());
    CHECK(report["passed"] == false);
    CHECK(check->at("status") == "fail");
    CHECK(check->at("detail").get<std::string>() == has(fault.detail));
    CHECK_FALSE(check->at("fix").get<std::string>().empty());
    CHECK(check->at("fix").get<std::string>() == has(fault.fix));
    proven.insert(fault.check);
  }
  std::set<std::string> rest;
  for (const Json& check : sound["checks"]) {
    if (!proven.contains(check["name"])) rest.insert(check["name"]);
  }
  return rest;
}

void prove(const std::string& kind, const std::vector<Fault>& faults,
           const std::set<std::string>& proven_elsewhere = {}) {
  CHECK(unproven(kind, faults) == proven_elsewhere);
}

TEST_CASE("each broken optimizer fails the right check") {
  prove("optimizer",
        {{"newer_major", "descriptor", "it is built for ABI 2.2 and this Drawbar has ABI 1.2"},
         {"newer_minor", "descriptor", "it is built for ABI 1.3"},
         {"unknown_kind", "descriptor", "its kind is \"toaster\""},
         {"other_name", "descriptor", "rename it to optimizer_other.so"},
         {"no_update", "descriptor", "one of update_tile and update_slices"},
         {"bad_default", "descriptor", "option \"momentum\" has the default 2"},
         {"crash_on_load", "descriptor", "it crashed"},
         {"crash", "update", "Segmentation fault"},
         {"hang", "update", "it hung"},
         {"exit", "update", "it ended the process"},
         {"no_effect", "update", "no weight changed"},
         {"unguarded_option", "options", "with momentum = 0"},
         {"static_state", "determinism"},
         {"write_past_end", "bounds", "it wrote outside the state"},
         {"read_past_end", "bounds", "it crashed"},
         {"write_to_gradient", "bounds", "it wrote to the gradient"},
         {"slice_norm", "slices"},
         {"faint_slice_norm", "slices"},
         {"rare_slice_norm", "slices"},
         {"no_tail", "lengths"},
         {"task_order", "threads"},
         {"rank_dependence", "ranks"},
         {"instance_state", "state"},
         {"truncation", "types", "rounded to nearest even"},
         {"no_scale", "scale"},
         {"fixed_rate", "schedule", "\"lr\""},
         {"static_options", "instances"},
         {"zero_division", "zeros"},
         {"large_tensors", "large"},
         {"lazy_narrow", "full_rows", "element 1024 of parameter 1"},
         {"lazy_decay", "absent_rows", "in step 3"},
         {"lazy_stale_weight", "cut_rows", "rounded"},
         {"needs_dimensions", "shapes", R"(in step 1, on "logit_scale" [])"},
         {"overrun_on_one_row", "bounds", R"(of "score.weight" [1,17])"},
         {"counter_wraps", "long", R"(of "lm_head.bias" [64] is inf or NaN after step 256)"},
         {"climbs_when_large", "descent", "[33,32771] moves up its gradient"},
         {"climbs_late", "descent", "in step 1101"},
         {"blocks_by_slice", "slices", "after step 2, element 64 of", "multiples of 256"},
         {"rounds_to_nearest", "rounding", "% of the way"},
         {"bits_by_slice", "rounding", "in slices, without a master"}},
        {"groups", "evaluation"});
}

TEST_CASE("each misuse of ABI 1.1's optimizer features fails the right conformance check") {
  unproven("extended",
           {{"unknown_type", "descriptor", R"(give the slot "steps" one of the types)"},
            {"many_rounds", "descriptor", "give rounds of"},
            {"no_alignment", "descriptor", R"(gives 0 as the alignment for the per-block slot "block_sizes")"},
            {"negative_size", "descriptor", R"(gives -1 as the count of the slot "columns")"},
            {"huge_size", "descriptor", R"(as the count of the slot "columns")"},
            {"few_sums", "update", "it wrote outside the sums"},
            {"small_slot", "bounds", R"(it wrote outside the state "columns")"},
            {"bytes_as_floats", "bounds", R"(it wrote outside the state "steps")"},
            {"model_overrun", "bounds", "it wrote outside the model's state"},
            {"moves_in_measure", "bounds", "measure changed a weight"},
            {"column_by_tile", "slices", "", "`offset`"},
            {"column_by_long_tile", "slices", "with longer tiles", "`offset`"},
            {"rounds_in_instance", "ranks"},
            {"model_in_instance", "groups"},
            {"evaluation_by_tile", "evaluation", "in slices, for evaluation"},
            {"evaluation_writes", "evaluation", "changed the state"}});
}

TEST_CASE("a basic optimizer's failures, and its misuse of scratch memory, are reported with the parameter") {
  unproven("scratchy", {{"fails_in_one_tile", "update", R"(for "lm_head.bias", the sky has fallen)"},
                        {"too_much_scratch", "update", "there are no 4611686018427387904 bytes of scratch memory"},
                        {"overlaps", "update", "matmul's c overlaps a factor", "the message is"},
                        {"decomposes_nan", "update", "symmetric_eigen got a matrix with an inf or a NaN"},
                        {"scratch_overrun", "bounds", "it wrote outside its scratch memory", "the 4 bytes"}});
}

TEST_CASE("correct optimizers pass conformance even with tiny steps or without an fp32 master") {
  for (const char* variant : {"rightly_tiny_steps", "rightly_no_master"}) {
    const Json report = conform(Scratch(), "optimizer", variant);
    CHECK_MESSAGE(report["passed"] == true, report.dump(1));
  }
}

TEST_CASE("each broken scheduler fails the right check") {
  prove("scheduler", {{"negative_rate", "finite", "at step 1001"},
                      {"beta_above_one", "finite", "at step 100"},
                      {"unguarded_option", "options", "warmup_steps = 1"},
                      {"static_state", "repeatable"},
                      {"counts_calls", "resume"}});
}

TEST_CASE("each broken curriculum fails the right check") {
  prove("curriculum", {{"no_limit", "range", "step 101 gives 1024"},
                       {"unguarded_option", "options", "period = 1"},
                       {"static_state", "repeatable"},
                       {"counts_calls", "resume"}});
}

TEST_CASE("each broken precision fails the right check") {
  prove("precision", {{"mixed_halves", "types"},
                      {"unguarded_option", "options", "window = 1"},
                      {"never_skips", "course", "did not skip"},
                      {"wrong_way", "course", "the scale rose"},
                      {"never_stops", "stop"},
                      {"forgets_counter", "state"}});
}

TEST_CASE("each broken sharding fails the right check") {
  prove("sharding", {{"gap", "coverage", "is primary on no rank"},
                     {"two_primaries", "coverage", "is primary on more than one rank"},
                     {"false_capability", "coverage", "keeps whole parameters"},
                     {"no_reduction", "result"},
                     {"no_publish", "result"},
                     {"unguarded_option", "options", "lazy = true"},
                     {"overwrites", "accumulation"},
                     {"waits_in_backward", "unused"},
                     {"one_set", "replicas", "it did not place"},
                     {"gone_in_backward", "units"},
                     {"sums_in_pairs", "subgroups", "in subgroups"},
                     {"only_fp32", "types"}});
}

TEST_CASE("each broken transport fails the right check") {
  prove("communication", {{"ignores_root", "collectives", "a broadcast"},
                          {"unguarded_option", "options"},
                          {"bf16_as_fp16", "types", "BFloat16"},
                          {"dirty_memory", "memory"},
                          {"no_groups", "groups"},
                          {"own_rounding", "agreement"},
                          {"blocking_start", "independence", "it hung"},
                          {"ignores_tags", "mismatch"},
                          {"waits_for_the_dead", "departure", "it hung"}});
}

TEST_CASE("each broken layer fails the right check") {
  prove("layer", {{"writes_input", "operations", "changes an input"},
                  {"unguarded_option", "options", "beta = 0"},
                  {"static_input", "replay", "another forward"},
                  {"wrong_slope", "gradients", "element 8 of input 0"}});
}

TEST_CASE("a plugin whose steps go on is not hung, however long the check takes") {
  const Result result =
      Scratch().run("FAULT=slow drawbar conform --json --only update --timeout 3 " + broken("optimizer"));
  CHECK_MESSAGE(result.status == 0, result.err);
  CHECK(Json::parse(result.out)["checks"].back()["seconds"] > 3);
}

TEST_CASE("a plugin that exports more than its entry point fails only the exports check") {
  const Result result =
      Scratch().run("drawbar conform '" + (build_folder() / "broken/scheduler_leaky.so").string() + "'");
  CHECK(result.status == 1);
  CHECK(result.out == has("FAIL  exports        it also exports example_entry"));
  CHECK(count_of("FAIL", result.out) == 1);
}

TEST_CASE("conformance reports stay well-formed whatever the plugin says, and overwrite no other file") {
  const Scratch scratch;
  CHECK(conform(scratch, "optimizer", "chatter")["passed"] == true);
  scratch.run("FAULT=rude_failure drawbar conform " + broken("optimizer") + " --junit r.xml --json r.json");
  CHECK(Json::parse(read_text(scratch / "r.json"))["checks"][2]["detail"] == "optimizer broken: <b>\"&  ");
  boost::property_tree::ptree xml;
  boost::property_tree::read_xml(scratch / "r.xml", xml);
  CHECK(xml.get<int>("testsuites.testsuite.<xmlattr>.failures") == 1);
  CHECK(std::next(xml.get_child("testsuites.testsuite").begin(), 3)
            ->second.get<std::string>("failure.<xmlattr>.message") == has("<b>\"&"));

  CHECK(conform(scratch, "optimizer", "crash", "exports")["checks"].size() == 2);
  CHECK(scratch.run("drawbar conform step --only speed").err == has("no check \"speed\"; it has descriptor"));

  scratch.write("notes.txt", "mine");
  CHECK(scratch.run("drawbar conform step --json notes.txt").status == 2);
  CHECK(read_text(scratch / "notes.txt") == "mine");
}

TEST_CASE("a file that is not a plugin is refused, and broken plugin files do not affect the others") {
  const Scratch scratch;
  scratch.write("p/optimizer_junk.so", "junk");
  std::filesystem::copy(build_folder() / "broken/optimizer_broken.so", scratch / "p");
  std::filesystem::copy(build_folder() / "lib/drawbar/scheduler_step.so", scratch / "p");
  scratch.write("c.json", "{train_batch_size: 1, scheduler: {type: 'step', params: {step_size: 1}}}");
  const std::string drawbar = "FAULT=crash_on_load DRAWBAR_PLUGIN_PATH=p drawbar ";

  const Result refusal = scratch.run(drawbar + "conform junk");
  CHECK(refusal.status == 2);
  CHECK(refusal.out == has("it is no Drawbar plugin"));
  const Result listing = scratch.run(drawbar + "plugins");
  CHECK(listing.status == 0);
  CHECK(listing.out == has("zero2"));
  CHECK(listing.out == has("lib/drawbar/scheduler_step.so is hidden by " +
                           std::filesystem::canonical(scratch / "p/scheduler_step.so").string()));
  CHECK(listing.err == has("optimizer_junk.so: it is no Drawbar plugin"));
  CHECK(listing.err == has("optimizer_broken.so: it fails while it is loaded"));
  CHECK(scratch.run(drawbar + "check c.json").status == 0);
  CHECK(scratch.run(drawbar + "check c.json --set optimizer.type=step").err ==
        has("is a plugin of another kind: scheduler"));
}

}  // namespace
}  // namespace drawbar::test::broken_test
