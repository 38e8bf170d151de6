// The subcommands of `gradkeel`, each in the file of its name. cli/main.cc calls one of them, on the main
// thread, with the arguments that follow its name. It returns the exit code, or throws: InvalidInput exits
// with 2, and any other error with 1.
#pragma once

#include <string>
#include <vector>

namespace gradkeel::cli {

int run(const std::vector<std::string>& arguments);
int watch_jobs(const std::vector<std::string>& arguments);  // top
int submit(const std::vector<std::string>& arguments);
int wait_for_job(const std::vector<std::string>& arguments);  // wait
int delete_job(const std::vector<std::string>& arguments);    // delete
int list_runs(const std::vector<std::string>& arguments);     // ls
int logs(const std::vector<std::string>& arguments);
int stacks(const std::vector<std::string>& arguments);
int validate(const std::vector<std::string>& arguments);
int render_objects(const std::vector<std::string>& arguments);  // render
int plan(const std::vector<std::string>& arguments);
int gpus(const std::vector<std::string>& arguments);
int bench(const std::vector<std::string>& arguments);

}  // namespace gradkeel::cli
