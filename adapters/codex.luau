--!strict
-- Codex's own sandbox cannot start inside eva's, which holds it to the manifest.
function run(arguments: { job: string }, context: Context): string
	local command = { "codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access" }
	for _, word in { "-c", "approval_policy=never", "--cd", context.workspace, "--", arguments.job } do
		table.insert(command, word)
	end
	return eva.call("shell", { command = command, timeout = "30m" })
end
