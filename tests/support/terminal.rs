//! A terminal of a world's own, in tmux.

use std::time::{Duration, Instant};

use super::{EVA, World, assert_has};

pub struct Terminal<'a>(&'a World);

impl World {
    /// Runs eva with these words of a shell, and then shows its exit code and whether the terminal still echoes.
    pub fn terminal(&self, words: &str) -> Terminal<'_> {
        let script = format!(
            "trap : INT; sh -c 'echo $$ > ../pid; exec \"$@\"' - {EVA} {words}; echo exit=$? $(stty -a | grep -o ' -*echo '); sleep 100"
        );
        let terminal = Terminal(self);
        terminal.tmux(&["-f", "/dev/null", "new-session", "-d", "-x", "110", "-y", "40", "bash", "-c", &script]);
        terminal
    }
}

impl Terminal<'_> {
    pub fn tmux(&self, arguments: &[&str]) -> String {
        let output =
            self.0.command("tmux").args(["-u", "-S"]).arg(self.0.root.join("tmux")).args(arguments).output().unwrap();
        String::from_utf8_lossy(&output.stdout).into()
    }

    pub fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-pJ"])
    }

    /// Each is a text, or a name such as `Enter` or `C-c`.
    pub fn press(&self, keys: &[&str]) -> &Self {
        self.tmux(&[&["send-keys"], keys].concat());
        self
    }

    #[track_caller]
    pub fn until(&self, part: &str) -> &Self {
        self.until_so(part, |screen| screen.contains(part))
    }

    #[track_caller]
    pub fn until_it_ends_with(&self, part: &str) -> &Self {
        self.until_so(part, |screen| screen.trim_end().ends_with(part))
    }

    #[track_caller]
    fn until_so(&self, part: &str, is_so: impl Fn(&str) -> bool) -> &Self {
        let began = Instant::now();
        while !is_so(&self.screen()) {
            assert!(began.elapsed() < Duration::from_secs(30), "no {part:?} on:\n{}", self.screen());
            std::thread::sleep(Duration::from_millis(10));
        }
        self
    }

    /// Types a line once the prompt is there.
    #[track_caller]
    pub fn say(&self, line: &str) -> &Self {
        self.until_it_ends_with("\n>").press(&[line, "Enter"])
    }

    #[track_caller]
    pub fn assert_left_well(&self) {
        assert_has(&self.until("exit=").screen(), &["exit=0 echo"]);
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
        let _ = std::fs::remove_file(self.0.root.join("tmux"));
    }
}
