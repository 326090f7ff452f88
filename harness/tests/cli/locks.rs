//! Writers at the same time, with and without file locks.

use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::support::{Output, Project, failed, passed, report, shell_suite, wait_until};

/// Each lock ends with the errno in `LOCKS`. With 0 it is granted and excludes nobody, as a lock
/// of another node does under Lustre's `localflock`.
const SHIM: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
static int answer(void) { int code = atoi(getenv("LOCKS")); if (code) errno = code; return code ? -1 : 0; }
int flock(int file, int how) { return answer(); }
#define CONTROL(name) int name(int file, int what, ...) { \
    va_list rest; va_start(rest, what); struct flock *lock = va_arg(rest, void *); va_end(rest); \
    if (what == F_GETLK) lock->l_type = F_UNLCK; \
    if (what == F_GETLK || what == F_SETLK || what == F_SETLKW) return answer(); \
    return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(file, what, lock); }
CONTROL(fcntl)
CONTROL(fcntl64)
"#;
const FILE_SYSTEMS: [i32; 4] = [libc::ENOSYS, libc::ENOLCK, libc::EOPNOTSUPP, 0];

fn with_shim() -> Project {
    let project = Project::new();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "shim.c", "-o", "shim.so", "-ldl"]);
    assert!(
        compiler.current_dir(project.write("shim.c", SHIM).path("")).status().unwrap().success()
    );
    project
}

fn without_locks(project: &Project, errno: i32, arguments: &[&str]) -> Command {
    let mut command = project.command(arguments);
    command.env("LD_PRELOAD", project.path("shim.so")).env("LOCKS", errno.to_string());
    command
}

fn all_at_once(commands: impl Iterator<Item = Command>) -> Vec<Output> {
    let threads: Vec<_> =
        commands.map(|command| std::thread::spawn(|| Output::of(command))).collect();
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

fn start(mut command: Command) -> Child {
    command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

#[test]
fn updates_of_one_list_at_once_keep_every_write() {
    let project = with_shim();
    let names = ["a", "b", "c", "d", "e", "f"];
    for name in names {
        project.write(
            format!("{name}.xml"),
            report(&failed("Ring", name, &format!("wrong sum in {name}"))),
        );
    }
    for errno in [libc::ENOSYS, 0] {
        let update = |name| {
            without_locks(&project, errno, &["update", &format!("{name}.xml"), "--add", "--write"])
        };
        for output in all_at_once(names.map(update).into_iter()) {
            output.is(0, "");
        }
        let list: Value = serde_json::from_str(&project.read("known_failures.json")).unwrap();
        assert_eq!(list["tests"].as_object().unwrap().len(), names.len());
        std::fs::remove_file(project.path("known_failures.json")).unwrap();
    }
}

#[test]
fn runs_without_locks_take_a_step_in_turns_and_all_reach_the_history() {
    let project = with_shim();
    let step = "[[setup]]\nname = 'lib'\ncache_on = []\n\
        run = [['sh', '-c', 'mkdir busy && echo ran >> count && sleep 0.2 && rmdir busy']]\n";
    let suite = shell_suite("s", &passed("a", "t"), "");
    project.write("harness.toml", format!("{step}{suite}setup = ['lib']"));
    for errno in FILE_SYSTEMS {
        let _ = std::fs::remove_dir_all(project.path(".harness"));
        for output in all_at_once((0..4).map(|_| without_locks(&project, errno, &["run"]))) {
            assert!(!output.is(0, "1 passed").stderr.contains("history"), "{output:?}");
        }
        assert_eq!(project.take_words("count").len(), 1);
        Output::of(without_locks(&project, errno, &["history", "import", ".harness/runs"]))
            .is(0, "0 updated, 4 already imported");
    }
}

#[test]
fn imports_and_readers_of_one_history_lose_nothing_without_locks() {
    let project = with_shim();
    for run in 0..6 {
        let cases: String =
            (0..1500).map(|test| passed(&format!("C{run}"), &format!("t{test}"))).collect();
        project.write(format!("runs/{run}.xml"), report(&cases));
    }
    for errno in [libc::ENOLCK, 0] {
        let _ = std::fs::remove_dir_all(project.path(".harness"));
        project.import(1, &["first"], &[]);
        let pair = |run| {
            [&["history", "import", &format!("runs/{run}.xml")][..], &["history", "first"]]
                .map(|words| without_locks(&project, errno, words))
        };
        for output in all_at_once((0..6).flat_map(pair)) {
            output.is(0, "");
        }
        project.harness(&["history", "import", "runs"]).is(0, "0 updated, 6 already imported");
    }
}

#[test]
fn a_live_run_keeps_its_record_and_a_killed_one_leaves_no_lock() {
    let project = with_shim();
    let step = "[[setup]]\nname = 'lib'\nrun = [['sh', '-c', 'touch begun; test -e go || exec sleep 600']]\n";
    let suite = shell_suite("s", &passed("a", "t"), "");
    project.write("harness.toml", format!("{step}{suite}setup = ['lib']"));
    let mut first = start(without_locks(&project, libc::ENOSYS, &["run", "--out", "out"]));
    wait_until(|| project.path("begun").exists());
    let resume = || Output::of(without_locks(&project, libc::ENOSYS, &["run", "--resume", "out"]));
    let refused = resume();
    first.kill().unwrap();
    refused.is(2, "another harness is still writing this run");
    project.write("go", "");
    resume().is(0, "1 passed -> PASSED");
    first.wait().unwrap();
    assert_eq!(project.path(".harness/locks").read_dir().unwrap().count(), 0);
}
