-- The `eva` table of agents, triggers and adapters. Point an editor's Luau language server at this file as a definition file.

export type Task = { input: string, round: number }

-- The keys of task.json, and these.
export type Spec = { input: string?, name: string?, after: { string }?, reply: string?, [string]: any }

export type Child = {
	name: string,
	-- A task's state, or "skipped" if one that it comes after is not done.
	state: string,
	dir: string,
	result: string?,
	-- The bytes of the result.
	size: number,
	error: string?,
	question: string?,
}

-- What a trigger's `on_done` gets: the task's status.json, and these.
export type Ending = {
	id: string?,
	state: string,
	result: string?,
	error: string?,
	dir: string,
	key: any,
	-- What `check` was given.
	event: any,
	-- False if the task waits for a person, or will be tried again.
	final: boolean,
}

-- What an adapter's `run` gets after its arguments.
export type Context = { key: string, env: { [string]: string }, workspace: string }

-- What a trigger may set.
declare INTERVAL: (string | number)?
declare SETTLE: (string | number)?
declare WATCH: (string | { string })?
declare TAIL: (string | { string })?
declare TOPICS: (string | { string })?
declare ONCE: boolean?
declare PRIORITY: number?
declare WORKSPACE: string?
declare POLICY: string?

declare eva: {
	-- A tool's bare, whole result. Raises an error when the call is denied or fails.
	call: (tool: string, arguments: { [string]: any }) -> string,
	-- A model's answer, without tools. A trigger has no `model`, `spawn` or `window`.
	model: (prompt: string) -> string,
	-- Runs children side by side, and gives their outcomes in order. Each is a Spec, or a string as its input.
	spawn: (specs: { any }) -> { Child },
	-- The tokens that the model takes.
	window: () -> number,
	-- The readable paths that match, sorted. `**` crosses folders.
	glob: (pattern: string) -> { string },
	-- Adds a line to output.txt.
	log: (text: any) -> (),
	-- Seconds since 1970.
	now: () -> number,
	emit: (topic: string, payload: any) -> (),
	-- Seconds since a person last started or answered a task, or 0 while one of theirs runs.
	idle: () -> number,
	-- In a trigger: outlives reloads and restarts.
	state: any,
	-- In a trigger: has `check` called at this time, in place of any that was asked for before.
	wake: (time: number?) -> (),
	-- In a trigger in the home: what `eva evolve run --json` prints.
	evolve: () -> { state: string, reason: string?, proposal: { id: string, state: string }? },
	json: {
		encode: (value: any) -> string,
		decode: (text: string) -> any,
	},
}
