package org.pytorch.serve

import groovy.transform.CompileStatic
import io.netty.channel.ChannelDuplexHandler
import io.netty.channel.ChannelFutureListener
import io.netty.channel.ChannelHandlerContext
import io.netty.channel.ChannelOption
import io.netty.channel.ChannelPromise
import io.netty.handler.codec.http.FullHttpRequest
import io.netty.handler.codec.http.HttpHeaders
import io.netty.handler.codec.http.HttpMethod
import io.netty.handler.codec.http.HttpResponse
import io.netty.handler.codec.http.HttpResponseStatus
import io.netty.handler.codec.http.HttpUtil
import io.netty.handler.codec.http.HttpVersion
import io.netty.handler.codec.http.LastHttpContent
import org.pytorch.serve.http.ServiceUnavailableException
import org.pytorch.serve.util.NettyUtils

/** TorchServe mixes the replies to pipelined requests, and ignores `Connection: close` and HTTP/1.0. */
@CompileStatic
class Connection extends ChannelDuplexHandler {
    private static final int MAX_WAITING = 64
    private static final int MAX_WAITING_BYTES = 256 << 10

    private final Deque<FullHttpRequest> waiting = new ArrayDeque<>()
    private boolean isAnswering, staysOpen, takesChunks

    @Override
    void handlerAdded(ChannelHandlerContext context) {
        // With TorchServe's 0, closing resets the connection and loses the end of the reply.
        context.channel().config().setOption(ChannelOption.SO_LINGER, -1)
    }

    /** Past the limits, the connection closes after the reply in progress, and HTTP has the client send again. */
    @Override
    void channelRead(ChannelHandlerContext context, Object request) {
        waiting.add((FullHttpRequest) request)
        startNext(context)
        long size = 0
        for (FullHttpRequest each : waiting) {
            size += each.content().readableBytes()
        }
        if (waiting.size() > MAX_WAITING || size > MAX_WAITING_BYTES) {
            staysOpen = false
            dropWaiting()
        }
    }

    @Override
    void write(ChannelHandlerContext context, Object part, ChannelPromise promise) {
        if (part instanceof HttpResponse) {
            HttpResponse head = (HttpResponse) part
            staysOpen &= HttpUtil.isKeepAlive(head)
            HttpUtil.setKeepAlive(head, staysOpen)
            if (!takesChunks) {
                HttpUtil.setTransferEncodingChunked(head, false)
            }
        }
        context.write(part, promise)
        if (part instanceof LastHttpContent && staysOpen) {
            isAnswering = false
            context.executor().execute { startNext(context) }
        } else if (part instanceof LastHttpContent) {
            promise.addListener(ChannelFutureListener.CLOSE)
        }
    }

    @Override
    void channelInactive(ChannelHandlerContext context) {
        dropWaiting()
        context.fireChannelInactive()
    }

    private void dropWaiting() {
        while (!waiting.isEmpty()) {
            waiting.poll().release()
        }
    }

    private void startNext(ChannelHandlerContext context) {
        FullHttpRequest request = isAnswering ? null : waiting.poll()
        if (request == null) {
            return
        }
        isAnswering = true
        takesChunks = request.protocolVersion() != HttpVersion.HTTP_1_0
        staysOpen = takesChunks && HttpUtil.isKeepAlive(request)
        Throwable refusal = request.decoderResult().cause()
        if (refusal instanceof ServiceUnavailableException) {
            request.release()
            NettyUtils.sendError(context, HttpResponseStatus.SERVICE_UNAVAILABLE, refusal)
        } else {
            translateHeaders(request)
            context.fireChannelRead(request)
        }
    }

    /** TorchServe looks for its key in Authorization alone, and tells a handler no method. */
    private static void translateHeaders(FullHttpRequest request) {
        if (!request.uri().startsWith('/predictions/')) {
            return
        }
        HttpHeaders headers = request.headers()
        if (!headers.get('Authorization') && headers.get('x-api-key')) {
            headers.set('Authorization', (Object) ('Bearer ' + headers.get('x-api-key')))
        }
        if (request.method() == HttpMethod.DELETE) {
            headers.set('x-http-method-override', (Object) 'DELETE')
        }
    }
}
