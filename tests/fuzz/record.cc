// Any bytes as a run's record, as one of its files of output, as a rank's output, or as a run's name.
#include "cli/records/record.h"

#include <fstream>

#include "cli/records/log_reader.h"
#include "cli/records/log_writer.h"
#include "cli/records/summary.h"
#include "common/text/printable.h"
#include "fuzz/fuzz.h"
#include "support/folder.h"

namespace gradkeel {
namespace {

using namespace records;

void as_record(std::string_view input) {
  RunRecord record;
  if (!accepts([&] { record = parse_record(input); })) return;
  ensure(to_document(parse_record(to_document(record))) == to_document(record));
  const std::string words =
      closing_summary("a", record) + describe_run("a", merge_workers({record, record}), 0);
  ensure(printable(words) == words);
}

void as_log(std::string_view input) {
  static const TemporaryFolder folder;
  const auto read = [&] {
    LogReader(0, "").read({folder.path}, [](const std::string&, const LogLine&) { return true; });
  };
  // Whatever a rank writes can be read back.
  fs::remove_all(attempt_folder(folder.path, 0));
  LogWriter writer(folder.path, {.file_bytes = 2048});
  writer.begin_attempt(0);
  writer.write("rank 0", 1, input.substr(0, input.size() / 2), 1);
  writer.flush(2);
  writer.write("rank 0", 1, input.substr(input.size() / 2), 3);
  writer.finish(4);
  read();

  std::ofstream(log_file(attempt_folder(folder.path, 0), "rank-1", 0), std::ios::binary) << input;
  accepts(read);
}

}  // namespace

void fuzz(std::string_view input) {
  as_record(input);
  as_log(input);
  ensure(name_problem(name_stem({std::string(input)})).empty());
  if (name_problem(input).empty()) ensure((fs::path("/a") / input).lexically_normal().parent_path() == "/a");
}

}  // namespace gradkeel
