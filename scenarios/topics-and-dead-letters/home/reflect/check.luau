TOPICS = "/deploy/*/done"

function check(event)
	return "Check " .. event.payload.app:upper()
end
