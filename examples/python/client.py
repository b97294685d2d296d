"""Commands, arrays and graphs. For a server that is already running, use berth.Client() for berth.local()."""

import berth

with berth.local() as client:
    job = client.submit(["echo", "hello"], time_limit="1m")
    print(job.wait(check=True).output(), end="")

    # One task for each row. Results come as tasks finish.
    rows = [{"a": a, "b": b} for a in (6, 8) for b in (2, 0)]
    for task in client.submit(["expr", "{a}", "/", "{b}"], table=rows).results():
        result = task.output().strip() if task.state == "succeeded" else f"exit code {task.exit_code}"
        print(rows[task.task - 1], result)

    graph = berth.Graph()
    squares = graph.add(
        "square", shell="echo $(({task} * {task}))", array=range(1, 5), stdout="square.{task}"
    )
    graph.add("gather", shell="cat square.* | paste -s -d ' '", needs=squares)
    print(client.submit(graph).wait(check=True).output("gather"), end="")
