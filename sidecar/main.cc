// gradkeel-sidecar: finds the subcommand and runs it.
#include <iostream>

#include "common/error/error.h"
#include "sidecar/commands.h"

int main(int argc, char** argv) {
  using namespace gradkeel;
  return run_main("gradkeel-sidecar", [&] {
    const std::string command = argc > 1 ? argv[1] : "";
    std::vector<std::string> arguments(argv + std::min(argc, 2), argv + argc);
    if (command == "serve") return serve(arguments);
    if (command == "probe" && arguments.size() == 1) return probe(arguments[0]);
    if (command == "self-test" && arguments.empty()) return self_test();
    if (const size_t count = arguments.size();
        command == "install" && count > 3 && arguments[count - 3] == "--code") {
      unpack_code(arguments[count - 2], arguments[count - 1]);
      arguments.resize(count - 3);
    }
    if (command == "install" && arguments.size() == 1) return install(arguments[0], false);
    if (command == "install" && arguments.size() == 2 && arguments[1] == "--with-sidecar")
      return install(arguments[0], true);
    std::cerr << "gradkeel-sidecar " GRADKEEL_VERSION
                 ", which the operator and `gradkeel run` start for you\n"
                 "usage: gradkeel-sidecar serve OPTIONS | probe SOCKET | self-test |"
                 " install FOLDER [--with-sidecar] [--code PARTS FOLDER]\n";
    return 2;
  });
}
