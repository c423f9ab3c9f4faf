TOPICS = "/order"

function check(event)
	local number = event.payload.number
	return { input = `Total the order {number}`, done_when = `test -s total-{number}`, attempts = 1 }
end
