#include "cli/records/record_writer.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <tuple>

#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::records {
namespace {

constexpr size_t kRoomForOutcome = 16384;

void make_private_folders(const fs::path& folder) {
  if (::access(folder.c_str(), F_OK) == 0) return;
  if (folder.has_relative_path() && folder.has_parent_path()) make_private_folders(folder.parent_path());
  if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST)
    throw_errno(cat("cannot create ", folder.string()));
}

Fd create_private_file(const fs::path& path) {
  const std::string what = cat("cannot write ", path.string());
  return Fd::checked(::open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), what);
}

void write_record(const fs::path& worker, const RunRecord& record) {
  const fs::path path = worker / kRecordFile;
  const std::string temporary = path.string() + ".new";
  const std::string what = cat("cannot write ", path.string());
  const Fd file = create_private_file(temporary);
  // A network file system reports a full disk only when a descriptor is closed.
  if (!write_all(file.get(), to_document(record)) || ::close(::dup(file.get())) != 0 ||
      ::rename(temporary.c_str(), path.c_str()) != 0)
    throw_errno(what);
}

// False if `to` is taken.
bool move_into_place(const fs::path& from, const fs::path& to) {
  const std::string what = cat("cannot create ", to.string());
  if (::rename(from.c_str(), to.c_str()) == 0) return true;
  if (errno != ENOTEMPTY && errno != EEXIST && errno != ENOTDIR) throw_errno(what);
  return false;
}

// Workers without a name of the user's have only their --master to know each other by.
bool is_same_run(const fs::path& store, const std::string& name, bool is_numbered, const RunRecord& own) try {
  const std::optional<StoredRun> run = read_run(store, name);
  if (!run) return false;
  const RunRecord& other = run->workers.front();
  return other.worker >= 0 && other.ranks.to_string() == own.ranks.to_string() &&
         other.slurm_step == own.slurm_step &&
         (!is_numbered || (other.master == own.master && !has_ended(run->whole.state)));
} catch (const InvalidInput&) {
  return false;
}

}  // namespace

RecordWriter::RecordWriter(fs::path store, const WantedName& name, const RunRecord& record)
    : store_(std::move(store)), worker_(cat("worker-", std::max(record.worker, 0))) {
  make_private_folders(store_);
  std::string draft = store_ / ".new-XXXXXX";
  if (::mkdtemp(draft.data()) == nullptr) throw_errno(cat("cannot write in ", store_.string()));
  std::error_code ignored;
  try {
    const fs::path worker = fs::path(draft) / worker_;
    make_private_folders(worker);
    alive_ = create_private_file(worker / kAliveFile);
    ::flock(alive_.get(), LOCK_EX | LOCK_NB);
    write_record(worker, record);
    // save() gives these bytes back at the end, so that the outcome fits even if the disk has filled.
    write_all(alive_.get(), std::string(kRoomForOutcome, '\n'));
    renew(60s);
    if (name.is_stem) {
      take_next_number(name.text, draft, record);
    } else if (!try_name(name.text, false, draft, record)) {
      throw InvalidInput(cat("--name: there is already a run called ", name.text,
                             "; choose another name, or remove ", (store_ / name.text).string()));
    }
  } catch (const Error&) {
    alive_ = Fd();
    fs::remove_all(draft, ignored);
    throw;
  }
  fs::remove(draft, ignored);
}

bool RecordWriter::try_name(const std::string& name, bool is_numbered, const fs::path& draft,
                            const RunRecord& record) {
  name_ = name;
  return move_into_place(draft, store_ / name) ||
         (record.worker >= 0 && is_same_run(store_, name, is_numbered, record) &&
          move_into_place(draft / worker_, folder()));
}

// A listing of a shared folder may be out of date, so only the rename says whether a number is free.
void RecordWriter::take_next_number(const std::string& stem, const fs::path& draft, const RunRecord& record) {
  const std::vector<int64_t> taken = run_numbers(store_, stem);
  for (const int64_t number : taken) {
    const std::string name = cat(stem, '-', number);
    if (record.worker >= 0 && is_same_run(store_, name, true, record) && try_name(name, true, draft, record))
      return;
  }
  int64_t number = taken.empty() ? 1 : taken.front() + 1;
  while (!try_name(cat(stem, '-', number), true, draft, record)) ++number;
}

void RecordWriter::save(const RunRecord& record) const {
  if (has_ended(record.state)) std::ignore = ::ftruncate(alive_.get(), 0);
  write_record(folder(), record);
}

void RecordWriter::renew(std::chrono::seconds time) const {
  const std::array<timespec, 2> times{{{0, UTIME_OMIT}, {now_ms() / 1000 + time.count(), 0}}};
  ::futimens(alive_.get(), times.data());
}

void RecordWriter::discard() {
  alive_ = Fd();
  std::error_code ignored;
  fs::remove_all(folder(), ignored);
  fs::remove(store_ / name_, ignored);  // unless other workers are in it
}

}  // namespace gradkeel::records
