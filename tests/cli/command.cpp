#include "cli/command.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>

namespace moefuse::test {
namespace {

namespace fs = std::filesystem;

::testing::AssertionResult ended_with(const Outcome& outcome, int status, const std::vector<std::string>& phrases) {
  const std::string& text = status == 0 ? outcome.out : outcome.err;
  const auto printed = [&](const std::string& phrase) { return text.find(phrase) != std::string::npos; };
  return ::testing::AssertionResult(outcome.status == status && std::ranges::all_of(phrases, printed))
         << "status " << outcome.status << "\nstandard output:\n"
         << outcome.out << "standard error:\n"
         << outcome.err;
}

}  // namespace

pid_t start_command(const Arguments& arguments, int out, int err, const std::string& prelude) {
  // Found from this program, so that the build folder can be moved.
  const fs::path command = fs::read_symlink("/proc/self/exe").parent_path() / ".." / "moefuse";
  Arguments words = {"sh", "-c", prelude + "\nexec \"$0\" \"$@\"", command};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, out, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, err, STDERR_FILENO);
  // Tests that a shell runs in the background ignore SIGINT, and the command would inherit that.
  sigset_t signals;
  sigfillset(&signals);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);

  pid_t process = 0;
  const int error = posix_spawnp(&process, "sh", &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), "sh");
  return process;
}

int wait_for(pid_t process) {
  int status = 0;
  waitpid(process, &status, 0);
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

Outcome run_command(const Arguments& arguments, const std::string& prelude) {
  const Scratch logs;
  const int out = creat((logs.path() / "out").c_str(), S_IRUSR | S_IWUSR);
  const int err = creat((logs.path() / "err").c_str(), S_IRUSR | S_IWUSR);
  const int status = wait_for(start_command(arguments, out, err, prelude));
  close(out);
  close(err);
  return {.status = status, .out = logs.read("out"), .err = logs.read("err")};
}

::testing::AssertionResult succeeded(const Outcome& outcome, const std::vector<std::string>& phrases) {
  return ended_with(outcome, 0, phrases);
}

::testing::AssertionResult failed(const Outcome& outcome, const std::vector<std::string>& phrases, int status) {
  return ended_with(outcome, status, phrases);
}

const fs::path& demo_folder() {
  static const Scratch kParent;
  static const fs::path kFolder = [] {
    fs::path folder = kParent.path() / "démo files";
    const Outcome outcome = run_command({"demo", "--device=cpu", "--keep", folder});
    if (outcome.status != 0) throw std::runtime_error("moefuse demo failed:\n" + outcome.out + outcome.err);
    return folder;
  }();
  return kFolder;
}

std::map<std::string, std::size_t> snapshot(const Scratch& folder) {
  std::map<std::string, std::size_t> hashes;
  for (const std::string& name : folder.names()) {
    hashes[name] = fs::is_regular_file(folder.path() / name) ? std::hash<std::string>()(folder.read(name)) : 0;
  }
  return hashes;
}

}  // namespace moefuse::test
