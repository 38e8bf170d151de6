#include "cli/job/job_file.h"

#include <unistd.h>

#include <nlohmann/json.hpp>
#include <set>

#include "cli/job/job_checks.h"
#include "common/error/error.h"
#include "common/job/cause.h"
#include "common/os/fd.h"
#include "common/text/text.h"
#include "operator/api/validation.h"
#include "operator/api/warnings.h"

namespace gradkeel::cli {
namespace {

constexpr size_t kMaxFindings = 50;

void add_findings(const Document& document, const std::vector<std::string>& texts,
                  std::vector<Finding>& findings) {
  for (const std::string& text : texts) {
    if (findings.size() == kMaxFindings) break;
    if (std::ranges::count(findings, printable(text), &Finding::text) == 0)
      findings.push_back({document.line_of(text), printable(text)});
  }
  std::ranges::stable_sort(findings, {}, &Finding::line);
}

// A document that claims to be gradkeel's is checked as a job, so that a misspelt kind is not passed over.
bool is_meant_as_job(const Json& object) {
  return text_at(object, {"kind"}) == api::kKind ||
         text_at(object, {"apiVersion"}).starts_with("gradkeel.io/");
}

struct Contents {
  void add(const Document& document) {
    const Json object = document.value();
    const std::string kind = text_at(object, {"kind"});
    if (kind.ends_with("List") && at(object, {"items"}).is_array()) {
      for (const Document& item : document.items("items")) add(item);
    } else if (is_meant_as_job(object)) {
      jobs.emplace_back(document);
    } else if (!kind.empty()) {
      other_kinds.insert(printable(kind));
    } else if (stray_line == 0) {
      stray_line = document.line_of("");
    }
  }

  std::vector<WrittenJob> jobs;
  std::set<std::string> other_kinds;
  int stray_line = 0;  // of the first document without a kind
};

}  // namespace

std::string source_of(const std::string& path) { return path == "-" ? "standard input" : path; }

std::string read_input(const std::string& path) {
  return path == "-" ? read_all(STDIN_FILENO, source_of(path)) : read_file(path);
}

WrittenJob::WrittenJob(Document written) : document(std::move(written)) { replace_object(document.value()); }

void WrittenJob::replace_object(Json job) {
  object = std::make_shared<const Json>(std::move(job));
  problems.clear();
  warnings.clear();
  if (const std::string kind = text_at(*object, {"kind"}); kind != api::kKind)
    refuse({cat("kind: must be ", api::kKind, kind.empty() ? "" : ", not ", kind)});
  refuse(api::validate(*object));
  refuse(metadata_problems(*object));
  warn(problems.empty() ? api::find_warnings(api::parse_job(object)) : api::misspelt_pod_fields(*object));
}

void WrittenJob::refuse(const std::vector<std::string>& found) { add_findings(document, found, problems); }

void WrittenJob::warn(const std::vector<std::string>& found) { add_findings(document, found, warnings); }

std::string WrittenJob::refusal(const std::string& source) const {
  std::string text = cat(source, " is not a valid job:");
  for (const auto& [line, problem] : problems) text += cat("\n  line ", line, ": ", problem);
  if (problems.size() == kMaxFindings) text += "\n  and perhaps more";
  for (const auto& [line, warning] : warnings) text += cat("\n  line ", line, ": warning: ", warning);
  return text;
}

std::vector<std::string> WrittenJob::warning_lines(const std::string& source) const {
  std::vector<std::string> lines;
  lines.reserve(warnings.size());
  for (const auto& [line, warning] : warnings) lines.push_back(cat(source, ", line ", line, ": ", warning));
  return lines;
}

std::vector<WrittenJob> find_jobs(const std::string& text, const std::string& source) {
  Contents contents;
  for (const Document& document : read_documents(text, source)) contents.add(document);
  if (contents.jobs.empty()) {
    const std::vector<std::string> kinds(contents.other_kinds.begin(), contents.other_kinds.end());
    throw InvalidInput(cat(source, " must hold a document with kind: TrainingJob",
                           kinds.empty() ? "" : ", not only ", join(kinds, ", ")));
  }
  if (contents.stray_line != 0) {
    throw InvalidInput(cat(source, ", line ", contents.stray_line,
                           ": this document has no kind; give it one, or remove the --- next to it"));
  }
  return std::move(contents.jobs);
}

api::TrainingJob find_job(const std::string& text, const std::string& source,
                          std::vector<std::string>& warnings) {
  std::vector<WrittenJob> jobs;
  try {
    jobs = find_jobs(text, source);
  } catch (const InvalidInput&) {
    if (!source.ends_with(".py") && !source.ends_with(".sh")) throw;
    throw InvalidInput(cat(source, " is taken for a job file; to run a command, put it after --"));
  }
  if (jobs.size() > 1) {
    throw InvalidInput(cat(source, " must hold one document with kind: TrainingJob, not ", jobs.size(),
                           "; the second starts on line ", jobs[1].document.line_of("")));
  }
  if (!jobs[0].problems.empty()) throw InvalidInput(jobs[0].refusal(source));
  warnings = jobs[0].warning_lines(source);
  return api::parse_job(jobs[0].object);
}

}  // namespace gradkeel::cli
