<?php
// Runs one action on Laravel's own Redis queue, and prints the result as JSON.
// Usage: php laravel.php '{"url": ..., "prefix": ..., "queue": ..., "action": ..., ...}'

require 'Illuminate/Queue/autoload.php';
require 'Illuminate/Redis/autoload.php';

use Illuminate\Container\Container;
use Illuminate\Queue\RedisQueue;
use Illuminate\Redis\RedisManager;
use Illuminate\Support\Carbon;

$request = json_decode($argv[1]);
Carbon::setTestNow(Carbon::now()->addSeconds($request->seconds_ahead ?? 0));

$container = new Container;
$redis = new RedisManager($container, 'phpredis', [
    'options' => ['prefix' => $request->prefix],
    'default' => ['url' => $request->url],
]);
$queue = new RedisQueue($redis, $request->queue, 'default', 90);
$queue->setContainer($container);

// Takes every ready job, and gives their bodies.
function take(RedisQueue $queue, callable $then): array
{
    $bodies = [];
    while ($job = $queue->pop()) {
        $bodies[] = $job->getRawBody();
        $then($job);
    }
    return $bodies;
}

echo json_encode(match ($request->action) {
    'push_raw' => $queue->pushRaw($request->body),
    'push_native' => $queue->push('App\Jobs\SendInvoice', ['lines' => [], 'path' => 'a/é']),
    'push_with_data' => $queue->push('App\Jobs\SendInvoice@handle', ...$request->data),
    'finish' => take($queue, fn ($job) => $job->delete()),
    'release' => take($queue, fn ($job) => $job->release(30)),
    'abandon' => take($queue, fn ($job) => null),
});
