-- When nobody has worked for half an hour, takes the next line of backlog.txt. With none left, it calls no model.
INTERVAL = "5m"

function check(tick): Spec?
	if eva.idle() < 30 * 60 or tick.open_tasks > 0 or #eva.glob("backlog.txt") == 0 then
		return nil
	end
	for item in eva.call("read", { path = "backlog.txt" }):gmatch("%S[^\r\n]*") do
		if not eva.state[item] and item:sub(1, 1) ~= "#" then
			eva.state[item] = true
			return { input = item, key = item, priority = -1 }
		end
	end
	return nil
end
