#include "common/nested_launcher.h"

#include <algorithm>
#include <span>
#include <string_view>

#include "common/text.h"

namespace gradkeel {
namespace {

using Words = std::span<const std::string>;
using Found = std::optional<std::string>;

bool one_of(std::string_view word, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, word) != names.end();
}

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// Splits a shell command line into simple commands, each a list of unquoted words. It stops at a
// here-document, whose lines are not commands. What it misses, the launcher finds among live processes.
std::vector<std::vector<std::string>> simple_commands(std::string_view line) {
  std::vector<std::vector<std::string>> commands(1);
  std::string word;
  const auto end_word = [&] {
    if (!word.empty()) commands.back().push_back(word);
    word.clear();
  };
  char quote = 0;
  for (size_t i = 0; i < line.size(); ++i) {
    const char letter = line[i];
    if (letter == '\\' && quote != '\'' && i + 1 < line.size()) {
      if (line[++i] != '\n') word += line[i];
    } else if (quote != 0) {
      if (letter == quote)
        quote = 0;
      else
        word += letter;
    } else if (letter == '"' || letter == '\'') {
      quote = letter;
    } else if (line.substr(i).starts_with("<<")) {
      break;
    } else if (letter == '#' && word.empty()) {
      i = std::min(line.find('\n', i), line.size()) - 1;
    } else if (letter == ' ' || letter == '\t') {
      end_word();
    } else if (std::string_view(";&|()`\n").find(letter) != std::string_view::npos) {
      end_word();
      commands.emplace_back();
    } else {
      word += letter;
    }
  }
  end_word();
  return commands;
}

Found find_launcher(Words words);

Found find_in_python(Words arguments) {
  for (; !arguments.empty(); arguments = arguments.subspan(1)) {
    if (arguments[0] == "-c") break;
    if (!arguments[0].starts_with('-')) return find_launcher(arguments);  // a script such as bin/torchrun
    if (arguments[0] != "-m" || arguments.size() < 2) continue;
    if (one_of(arguments[1], {"torch.distributed.run", "torch.distributed.launch"})) return "torchrun";
    if (arguments[1] == "accelerate.commands.launch") return "accelerate launch";
    break;
  }
  return std::nullopt;
}

Found find_in_shell(Words arguments) {
  const auto flag = std::ranges::find_if(arguments, [](const std::string& word) {
    return word.starts_with('-') && !word.starts_with("--") && word.find('c') != std::string::npos;
  });
  if (arguments.end() - flag < 2) return std::nullopt;
  for (const auto& command : simple_commands(flag[1])) {
    if (Found found = find_launcher(command)) return found;
  }
  return std::nullopt;
}

bool precedes_a_command(const std::string& word) {
  return word.find('=') != std::string::npos ||
         one_of(base_name(word), {"exec", "env", "time", "nohup", "nice", "then", "do", "else", "if", "{",
                                  "uv", "poetry", "pixi", "run"});
}

Found find_launcher(Words words) {
  while (!words.empty() && precedes_a_command(words[0])) words = words.subspan(1);
  if (words.empty()) return std::nullopt;
  const std::string_view program = base_name(words[0]);
  const Words arguments = words.subspan(1);
  if (!arguments.empty() && one_of(arguments[0], {"--help", "-h", "--version"})) return std::nullopt;
  if (one_of(program, {"torchrun", "deepspeed", "mpirun", "mpiexec", "horovodrun"}))
    return std::string(program);
  if (program == "accelerate" && !arguments.empty() && arguments[0] == "launch") return "accelerate launch";
  if (program.starts_with("python")) return find_in_python(arguments);
  if (one_of(program, {"sh", "bash", "dash", "ash", "zsh"})) return find_in_shell(arguments);
  return std::nullopt;
}

}  // namespace

std::optional<std::string> nested_launcher_problem(const std::vector<std::string>& argv) {
  const Found launcher = find_launcher(argv);
  if (!launcher) return std::nullopt;
  return cat(*launcher,
             " starts ranks of its own, and gradkeel already runs the command once per rank; run the script "
             "directly (python train.py)",
             *launcher == "torchrun" ? ", or set launch: perPod (--launch perPod)" : "");
}

}  // namespace gradkeel
