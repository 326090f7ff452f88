use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn fixture(name: &str) -> String {
    repository().join("fixtures").join(name).display().to_string()
}

/// The folders of the recorded reports, in order.
pub fn recorded_reports() -> Vec<PathBuf> {
    let mut cases: Vec<_> =
        std::fs::read_dir(fixture("reports")).unwrap().map(|case| case.unwrap().path()).collect();
    cases.sort();
    cases
}

/// The run, and the list before and after.
pub fn torch_rename() -> [String; 3] {
    ["run.xml", "before.json", "after.json"].map(|name| fixture(&format!("torch-rename/{name}")))
}

/// An empty folder to run the harness in.
pub struct Project(tempfile::TempDir);

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Project {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn copy_of(suite: &str) -> Self {
        let (project, source) = (Self::new(), fixture(&format!("suites/{suite}")));
        for file in walkdir::WalkDir::new(&source)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file())
        {
            project.write(
                file.path().strip_prefix(&source).unwrap(),
                std::fs::read(file.path()).unwrap(),
            );
        }
        project
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> &Self {
        std::fs::create_dir_all(self.path(&name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Writes a list whose entries are all of the category `c`.
    pub fn list(&self, tests: Value) -> &Self {
        self.write(
            "known_failures.json",
            json!({"tests": tests, "categories": {"c": "a cause"}}).to_string(),
        )
    }

    /// Writes [`run_on`] to `run.xml`, and puts it in the history.
    pub fn import(&self, day: u32, tests: &[&str], facts: &[&str]) -> &Self {
        let facts = facts.iter().flat_map(|fact| ["--fact", fact]);
        let arguments: Vec<_> = ["history", "import", "run.xml"].into_iter().chain(facts).collect();
        self.write("run.xml", run_on(day, tests)).harness(&arguments).is(0, "1 run added");
        self
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_harness"));
        command.args(arguments).current_dir(self.0.path()).env_remove("CARGO_TARGET_DIR");
        command
    }

    pub fn harness(&self, arguments: &[&str]) -> Output {
        Output::of(self.command(arguments))
    }

    /// Writes a config whose step `tools` brings pytest and CMake. All tests share it.
    pub fn with_tools(&self, rest: &str) -> &Self {
        let cache = json!(concat!(env!("CARGO_TARGET_TMPDIR"), "/tools"));
        let tools = "[[setup]]\nname = 'tools'\ncache_on = []\npath = '{tools}/bin'\n\
            run = [['python3', '-m', 'venv', '{tools}'], ['{tools}/bin/pip', 'install', 'pytest==9.2.0', 'pytest-xdist==3.9.0', 'pytest-rerunfailures==16.7', 'pytest-dependency==0.6.0', 'cmake==4.5.1']]";
        self.write(
            "harness.toml",
            format!("cache = {cache}\nhistory = 'history.sqlite'\n{tools}\n{rest}"),
        )
    }

    /// Writes a pytest suite `py` with this module.
    pub fn with_pytest(&self, module: &str, settings: &str) -> &Self {
        let suite = "[[suite]]\nname = 'py'\nkind = 'pytest'\nsetup = ['tools']";
        self.write("test_it.py", module).with_tools(&format!("{suite}\n{settings}"))
    }

    /// Writes a CTest suite `c`. Each test is a name, a script and its properties.
    pub fn with_ctest(&self, tests: &[(&str, &str, &str)], settings: &str) -> &Self {
        let test = |(name, script, properties): &(&str, &str, &str)| {
            format!(
                "add_test({name} sh -c [==[{script}]==])\nset_tests_properties({name} PROPERTIES {properties})\n"
            )
        };
        let suite = "[[suite]]\nname = 'c'\nkind = 'ctest'\nsetup = ['tools']";
        self.write("CTestTestfile.cmake", tests.iter().map(test).collect::<String>());
        self.with_tools(&format!("{suite}\n{settings}"))
    }

    /// Runs into `out`, and checks that the folder and its XML replay to the same result.
    pub fn run(&self, arguments: &[&str]) -> Output {
        let _ = std::fs::remove_dir_all(self.path("out"));
        let output = self.json(&[&["run", "--out", "out"], arguments].concat());
        assert_eq!(self.json(&["replay", "out"]).stdout, output.stdout, "{}", output.stderr);
        let from_xml = self.json(&["replay", "out/junit.xml"]);
        assert_eq!((from_xml.code, from_xml.statuses()), (output.code, output.statuses()));
        output
    }

    /// The log of a test of the run in `out`.
    pub fn log_of(&self, output: &Output, name: &str) -> String {
        self.read(&format!("out/{}", output.test(name)["log"].as_str().unwrap_or_default()))
    }

    pub fn git(&self, words: &[&str]) -> String {
        let identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"];
        let output = Command::new("git")
            .args(identity)
            .args(words)
            .current_dir(self.path(""))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// Commits everything, and returns the hash.
    pub fn commit(&self) -> String {
        self.git(&["add", "--all"]);
        self.git(&["commit", "--quiet", "--allow-empty", "--message", "A change"]);
        self.git(&["rev-parse", "HEAD"])
    }

    /// Makes a repository without a commit, which ignores what runs write.
    pub fn with_git(&self) -> &Self {
        self.git(&["init", "--quiet", "--initial-branch=main"]);
        self.write(
            ".gitignore",
            "out*\n*.sqlite*\n.harness\n__pycache__\n.pytest_cache\nTesting\n.venv\n",
        )
    }

    /// Runs a `harness` command line that the harness has printed.
    pub fn printed(&self, command: &Value) -> Output {
        let words = shlex::split(command.as_str().unwrap()).unwrap();
        self.harness(&Vec::from_iter(words[1..].iter().map(String::as_str)))
    }

    /// Starts a harness that hears SIGHUP, even when the tests run under `nohup`.
    pub fn spawn(&self, arguments: &[&str]) -> std::process::Child {
        let mut command = self.command(arguments);
        // SAFETY: `signal` may be called between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                Ok(())
            })
        };
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    /// The words of a file that tests add to, which is then removed.
    pub fn take_words(&self, name: &str) -> Vec<String> {
        let words = self.read(name).split_whitespace().map(str::to_owned).collect();
        let _ = std::fs::remove_file(self.path(name));
        words
    }

    pub fn json(&self, arguments: &[&str]) -> Output {
        self.harness(&[arguments, &["--format", "json"]].concat())
    }
}

impl Output {
    pub fn of(mut command: Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    pub fn value(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:#?}"))
    }

    /// The verdict's test of this name.
    pub fn test(&self, name: &str) -> Value {
        let tests = self.value()["tests"].as_array().unwrap().clone();
        tests.into_iter().find(|test| test["name"] == name).unwrap_or_else(|| panic!("{self:#?}"))
    }

    /// Each test as `name status [kind]`, sorted.
    pub fn statuses(&self) -> Vec<String> {
        let describe = |test: &Value| {
            ["name", "status", "kind"]
                .iter()
                .filter_map(|field| test[field].as_str())
                .collect::<Vec<_>>()
                .join(" ")
        };
        let mut tests: Vec<_> =
            self.value()["tests"].as_array().unwrap().iter().map(describe).collect();
        tests.sort();
        tests
    }

    /// The JSON, which must fit the schema of this name.
    pub fn fitting(&self, schema: &str) -> Value {
        let file = repository().join(format!("schemas/{schema}.schema.json"));
        let schema = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        jsonschema::validate(&schema, &self.value()).unwrap();
        self.value()
    }

    /// Asserts the exit code, and that `text` is in either stream.
    #[track_caller]
    pub fn is(&self, code: i32, text: &str) -> &Self {
        let has_text = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(
            self.code == code && has_text,
            "wanted exit {code} and {text:?}, got exit {}:\n{}{}",
            self.code,
            self.stderr,
            self.stdout
        );
        self
    }
}

pub fn report(cases: &str) -> String {
    format!("<testsuite name='s' timestamp='2026-06-15T10:00:00'>{cases}</testsuite>")
}

pub fn passed(classname: &str, name: &str) -> String {
    format!("<testcase classname='{classname}' name='{name}'/>")
}

pub fn failed(classname: &str, name: &str, message: &str) -> String {
    format!(
        "<testcase classname='{classname}' name='{name}'><failure message='{message}'>in the text</failure></testcase>"
    )
}

/// A config with one `command` suite that runs `script` and reports `cases`.
pub fn shell_suite(name: &str, cases: &str, script: &str) -> String {
    let script = format!("echo \"{}\" > \"$HARNESS_REPORT\"; {script}", report(cases));
    format!(
        "[[suite]]\nname = '{name}'\nkind = 'command'\ncommand = ['sh', '-c', {}]\n",
        json!(script)
    )
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = std::time::Instant::now();
    while !condition() {
        assert!(started.elapsed().as_secs() < 60, "waited in vain");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

pub fn assert_ends(pid: &str) {
    let stat = format!("/proc/{}/stat", pid.trim().parse::<u32>().unwrap());
    wait_until(|| std::fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z ")));
}

/// A report of that day of June 2026. `class.name` passes, and `class.name=message` fails.
pub fn run_on(day: u32, tests: &[&str]) -> String {
    let case = |test: &&str| {
        let (id, message) = test.split_once('=').unwrap_or((test, ""));
        let (class, name) = id.split_once('.').unwrap_or(("A", id));
        match message {
            "" => passed(class, name),
            "skip" => format!("<testcase classname='{class}' name='{name}'><skipped/></testcase>"),
            _ => failed(class, name, message),
        }
    };
    report(&tests.iter().map(case).collect::<String>()).replace("06-15", &format!("06-{day:02}"))
}

/// An entry of the category `c`.
pub fn entry(mut fields: Value) -> Value {
    fields["category"] = json!("c");
    fields
}

/// Quick and seeded.
pub fn property_cases(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
