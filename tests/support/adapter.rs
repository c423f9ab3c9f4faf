//! Adapters and skills in a world.

use super::*;

pub fn using(name: &str, arguments: Value) -> Reply {
    call("use", json!({"name": name, "arguments": arguments}))
}

pub fn looking_up(name: &str) -> Reply {
    call("use", json!({"name": name}))
}

impl World {
    pub fn adapter(&self, name: &str, manifest: &str) -> PathBuf {
        put(self.home.join(format!("adapters/{name}.toml")), manifest)
    }

    /// An adapter that runs this in bash, with more of its manifest.
    pub fn command_adapter(&self, name: &str, script: &str, more: &str) {
        self.adapter(
            name,
            &format!("description = 'Runs {name}'\ntransport = 'command'\ncommand = {}\n{more}", json!(script)),
        );
    }

    /// The test server, with these tools, behind a script that starts it in the background.
    pub fn server_adapter(&self, name: &str, tools: &str, more: &str) {
        put(self.home.join(format!("adapters/{name}/server.py")), include_str!("mcp_server.py"));
        let wrapper = format!("exec 9< \"$0\"; flock -s 9; sleep 60 & python3 \"$0\" {tools} <&0 & wait $!");
        let command = json!(["bash", "-c", wrapper, format!("./{name}/server.py")]);
        self.adapter(name, &format!("transport = 'mcp'\ncommand = {command}\n{more}"));
    }

    /// Puts one of the shipped examples in the home, with these replacements.
    pub fn example_adapter(&self, name: &str, changes: &[(&str, &str)]) {
        for file in ["toml", "luau"].map(|ending| format!("adapters/{name}.{ending}")) {
            let text = read(Path::new(env!("CARGO_MANIFEST_DIR")).join(&file));
            put(self.home.join(file), changes.iter().fold(text, |text, (old, new)| text.replace(old, new)));
        }
    }

    pub fn allow(&self, capabilities: &[&str]) -> String {
        self.policy(&format!("[tools]\nallow = {}", json!(capabilities)))
    }

    pub fn skill(&self, name: &str, description: &str, instructions: &str) -> PathBuf {
        put(
            self.home.join(format!("skills/{name}/SKILL.md")),
            format!("---\nname: {name}\ndescription: {description}\n---\n{instructions}\n"),
        )
    }
}
