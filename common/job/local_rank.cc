#include "common/job/local_rank.h"

#include <algorithm>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

// These take the index of the word after the interpreter, and return that of the script's first argument.
size_t after_python_script(const std::vector<std::string>& argv, size_t next) {
  while (next < argv.size()) {
    const std::string& word = argv[next++];
    if (!word.starts_with('-') || word == "-") break;
    // Letters may be joined, as in -um. The first that takes a value takes the rest, or else the next word.
    const size_t letter = word.starts_with("--") ? std::string::npos : word.find_first_of("cmWX");
    if (letter == std::string::npos) continue;
    if (letter + 1 == word.size()) ++next;
    if (word[letter] == 'c' || word[letter] == 'm') break;
  }
  return next;
}

size_t after_shell_script(const std::vector<std::string>& argv, size_t next) {
  while (next < argv.size()) {
    const std::string& word = argv[next++];
    if (!word.starts_with('-')) break;
    if (word.starts_with("--")) continue;
    if (word.find('c') != std::string::npos) {
      throw InvalidInput(
          "--pass-local-rank: a shell's -c line would not get the argument; write --local-rank=$LOCAL_RANK "
          "in it");
    }
    if (word.ends_with('o')) ++next;  // as in -eo pipefail
  }
  return next;
}

size_t first_script_argument(const std::vector<std::string>& argv) {
  for (size_t index = 0; index < argv.size(); ++index) {
    if (argv[index].find('=') != std::string::npos) continue;  // a variable for env, or a flag
    const std::string name = argv[index].substr(argv[index].rfind('/') + 1);
    if (name.ends_with(".py")) return index + 1;
    if (name.starts_with("python") && name.find_first_not_of("0123456789.t", 6) == std::string::npos)
      return after_python_script(argv, index + 1);
    if (name == "sh" || name == "bash" || name == "dash" || name == "zsh")
      return after_shell_script(argv, index + 1);
  }
  return argv.size();
}

}  // namespace

std::vector<std::string> with_local_rank(std::vector<std::string> argv, std::string_view value) {
  const auto place = static_cast<ptrdiff_t>(std::min(first_script_argument(argv), argv.size()));
  argv.insert(argv.begin() + place, cat("--local-rank=", value));
  return argv;
}

}  // namespace gradkeel
