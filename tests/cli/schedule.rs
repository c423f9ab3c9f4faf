//! Schedules through the binary. Their slots over long times are tested on a simulated clock in `src/reflect`.

use crate::support::*;

#[test]
fn a_run_by_hand_is_told_the_last_answer_and_delivery_is_retried_without_the_agent() {
    let (world, hook) = (World::new(), Webhook::start(&[(500, "down")]));
    let model = world.model([say("first-answer"), say("second-answer")]);
    world.schedule("report", json!({"schedule": "09:00", "task": "Report.", "notify": hook.url}));
    assert_eq!(world.eva(&["schedule", "run", "report"]).stdout, "first-answer");
    assert_eq!((model.count(), hook.heard().len()), (1, 2));
    let row = world.rows(&["schedule", "list"]).remove(0);
    assert_eq!(hook.heard()[1], json!({"text": "first-answer", "name": "report", "state": "done", "dir": row["dir"]}));
    assert!(row["state"] == "done" && row["next"].as_str().unwrap().contains("T09:00:00"));
    let _reflect = world.reflect(&[]);
    assert_eq!(world.eva(&["schedule", "run", "report"]).stdout, "second-answer");
    assert_has(&model.last().user(), &["Report.", "first-answer"]);
}

#[test]
fn chats_get_their_own_formats_in_which_an_answer_stays_text() {
    let world = World::new();
    let _model = world.model([say("<!channel> & <at user_id=\"all\"></at>")]);
    let deliver = |path: &str, answers| {
        let hook = Webhook::start(answers);
        world.schedule("s", json!({"schedule": "09:00", "task": "Go.", "notify": format!("{}{path}", hook.url)}));
        assert_eq!(world.eva(&["schedule", "run", "s"]).code, 0);
        hook.heard()
    };
    assert_eq!(
        deliver("/services/T0/B0/X", &[]),
        [json!({"text": "s\n&lt;!channel&gt; &amp; &lt;at user_id=\"all\"&gt;&lt;/at&gt;"})]
    );
    let feishu = deliver("/open-apis/bot/v2/hook/x", &[(200, r#"{"code": 9499, "msg": "Too Many Request"}"#)]);
    assert!(
        feishu.len() == 2
            && feishu[1]["msg_type"] == "text"
            && !feishu[1]["content"]["text"].as_str().unwrap().contains("<at")
    );
}

#[test]
fn a_schedule_outside_the_home_is_no_way_out_for_keys_or_answers() {
    let (world, hook) = (World::new(), Webhook::start(&[]));
    let _model = world.model([say("ok")]);
    let run = |file: &str, to: &str, flags: &[&str]| {
        put(world.work.join(file), json!({"schedule": "09:00", "task": "Go.", "notify": to}).to_string());
        world.eva(&[&["schedule", "run", file], flags].concat()).code
    };
    assert_eq!(
        [run("../s.json", &format!("{}/${{OPENAI_API_KEY}}", hook.url), &[]), run("s.json", &hook.url, &[])],
        [2, 2]
    );
    assert!(hook.heard().is_empty());
    let allow = world.policy(&format!("[network]\nallow = ['{}']", &hook.url[7..]));
    assert_eq!((run("s.json", &hook.url, &[&allow]), run("../s.json", &hook.url, &[]), hook.heard().len()), (0, 0, 2));
}

#[test]
fn schedules_are_added_and_switched_off_while_it_runs() {
    let world = World::new();
    let model = world.model([say("ok")]);
    let reflect = world.reflect(&[]);
    world.schedule("a", json!({"schedule": "Every 1s", "input": "job-a"}));
    model.until_asked("job-a");
    world.schedule("a", json!({"schedule": "every 1s", "task": "job-off", "enabled": false}));
    reflect.until_said("reloaded", 1);
    world.schedule("b", json!({"schedule": "every 1s", "task": "job-b"}));
    reflect.until_said("b: ", 2);
    assert!(!model.tasks().concat().contains("job-off") && world.rows(&["schedule", "list"])[0]["next"].is_null());
}

#[test]
fn a_schedule_that_cannot_be_meant_is_refused_with_its_words() {
    let world = World::new();
    let cases = [
        (json!({"schedule": "2020-01-01 09:00"}), "2020-01-01"),
        (json!({"schedule": "09:00", "timezone": "Mars/Base"}), "Mars/Base"),
        (json!({"schedule": "09:00", "repeat": "weekly"}), "needs a day"),
        (json!({"schedule": "09:00", "repeat": "weekly", "on": "mun"}), "mun"),
        (json!({"schedule": "09:00", "max_dealy": "1h"}), "max_dealy"),
        (json!({"schedule": "9 am"}), "9 am"),
    ];
    for (mut schedule, named) in cases {
        schedule["task"] = "x".into();
        world.schedule("s", schedule);
        let finished = world.eva(&["schedule", "next", "s"]);
        assert!(finished.code == 2 && finished.stderr.contains(named), "{named}");
    }
}

#[test]
fn the_shipped_schedule_runs_on_weekday_mornings() {
    let world = World::new();
    let (_model, file) =
        (world.model([say("ok")]), concat!(env!("CARGO_MANIFEST_DIR"), "/schedules/morning-report.json"));
    world.set("TZ", "Asia/Shanghai");
    let times = world.eva(&["schedule", "next", file, "--from", "2027-01-01", "--count", "2"]).stdout;
    assert_eq!(times, "2027-01-01T09:00:00+08:00\n2027-01-04T09:00:00+08:00");
    assert_eq!(world.eva(&["schedule", "run", file]).stdout, "ok");
}
