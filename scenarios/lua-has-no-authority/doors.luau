function run()
	-- selene: allow(global_usage)
	local globals: any = _G
	local found = `io: {globals.io}, os.execute: {globals.os and globals.os.execute}, loadstring: {globals.loadstring}`
	eva.call("write", { path = "allowed.txt", content = found })
	pcall(function()
		eva.call("shell", { command = "touch by-script" })
	end)
	pcall(eva.emit, "/deploy/now", {})
	return eva.spawn({ { name = "helper", input = "Make a file.", policy = "default" } })[1].result
end
