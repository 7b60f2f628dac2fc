// Runs the built `moefuse` command as a user would.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/synthetic.hpp"

namespace moefuse::test {

using Arguments = std::vector<std::string>;

struct Outcome {
  int status = 0;  // as a shell gives it: 128 + n after signal n
  std::string out;
  std::string err;
};

// `prelude` is shell code to run first, such as a ulimit.
pid_t start_command(const Arguments& arguments, int out, int err, const std::string& prelude = "");
int wait_for(pid_t process);
Outcome run_command(const Arguments& arguments, const std::string& prelude = "");

// Each holds if the command ended that way and printed all of `phrases`: to standard output if it succeeded, and to
// standard error if not.
::testing::AssertionResult succeeded(const Outcome& outcome, const std::vector<std::string>& phrases = {});
::testing::AssertionResult failed(const Outcome& outcome, const std::vector<std::string>& phrases, int status = 1);

// What `moefuse demo --keep` leaves, made once: a checkpoint for each format, and x.safetensors. Not to be changed.
const std::filesystem::path& demo_folder();

// A hash of every file under a folder, to show that a command left it as it was.
std::map<std::string, std::size_t> snapshot(const Scratch& folder);

}  // namespace moefuse::test
