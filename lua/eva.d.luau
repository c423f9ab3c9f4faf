-- The `eva` table of a Lua agent. Point an editor's Luau language server at this file as a definition file.

export type Task = { input: string, round: number }

declare eva: {
	-- A tool's bare, whole result. Raises an error when the call is denied or fails.
	call: (tool: string, arguments: { [string]: any }) -> string,
	-- A model's answer, without tools.
	model: (prompt: string) -> string,
	-- The readable paths that match, sorted. `**` crosses folders.
	glob: (pattern: string) -> { string },
	-- Adds a line to output.txt.
	log: (text: any) -> (),
	-- Seconds since 1970.
	now: () -> number,
	json: {
		encode: (value: any) -> string,
		decode: (text: string) -> any,
	},
}
